// What the rest of the extension sees of Metal. Nothing here knows an op or a format.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace metalq::mps {

// Compiles `source` and returns a number for its kernel `name`. Throws Metal's own message, and
// throws if that kernel cannot run `threads` threads a group. The language is Metal 3.1 unless
// `metal_4`.
int64_t compile(const std::string& source, const std::string& name, int64_t threads, bool metal_4);

// Encodes launches on torch's current stream, and does not wait for them. `program` holds, for
// each:
//   kernel, threadgroups, n, n indices into `operands`, m, m parameters.
void encode(c10::ArrayRef<at::Tensor> operands, c10::IntArrayRef program);

// The stream commits after this many launches, so that the GPU starts while the host runs ahead.
// Zero leaves that to torch.
void set_commit_interval(int64_t launches);

std::string device_name();

}  // namespace metalq::mps
