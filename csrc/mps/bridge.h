// What the rest of the extension sees of Metal. Nothing here knows an op or a format.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <optional>
#include <string>

namespace metalq::mps {

// Compiles `source` and returns a number for its kernel `name`. Throws Metal's own message, and
// throws if that kernel cannot run `threads` threads a group. The language is Metal 3.1 unless
// `metal_4`.
int64_t compile(const std::string& source, const std::string& name, int64_t threads, bool metal_4);

struct Binding {
  void* buffer;
  size_t offset;
};

Binding binding_of(const at::Tensor& tensor);

// All that the queue needs, gathered beforehand: no ATen op or allocation may run on it.
struct Launch {
  void* pipeline;
  size_t groups, threads;
  c10::SmallVector<Binding, 8> bindings;
  c10::IntArrayRef params;
};

using Launches = c10::SmallVector<Launch, 4>;

// `text` must outlive the result. It holds, for each launch:
//   kernel, threadgroups, n, n indices into `operands`, m, m parameters.
Launches parse(c10::IntArrayRef text, c10::ArrayRef<Binding> operands);

// Encodes them on torch's current stream, and does not wait for them. Throws instead, once, if
// Metal has aborted earlier work.
void encode(c10::ArrayRef<Launch> launches);

// Watches the command buffer that torch's next op goes into, and returns a number for it.
int64_t watch_work();

// Waits for the buffers that this thread has launched in or watched, up to number `last`. Throws as
// `encode` does, or returns how many buffers were ever aborted.
int64_t confirm_work(std::optional<int64_t> last);

// The stream commits after this many launches, so that the GPU starts while the host runs ahead.
// Zero leaves that to torch.
void set_commit_interval(int64_t launches);

std::string device_name();

}  // namespace metalq::mps
