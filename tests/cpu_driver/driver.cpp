// Runs the CPU kernels without torch. Standard input starts with the number of codebooks, and for
// each a buffer with its format's name and one with its values. A request is then the line
//
//   OP FORMAT TYPE THREADS ROWS ROW_STRIDE WIDTH COUNT
//
// and three buffers, each after a line with its size: the weights; x or the row ids; the bias.
// OP may also be an activation, for a layer of ROWS experts whose inner width is ROW_STRIDE. Its
// buffers are gate_up, x, down, the ids and their weights.
// The result's bytes go to standard output.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#include "kernels.h"
#include "parallel.h"

namespace {

using namespace metalq;

int thread_count = 1;

void run_on_threads(int64_t count, int64_t, RangeBody body, void* context) {
  const int64_t share = divide_up(count, thread_count);
  std::vector<std::thread> threads;
  for (int64_t begin = share; begin < count; begin += share) {
    threads.emplace_back(body, begin, std::min(begin + share, count), context);
  }
  body(0, share, context);
  for (std::thread& thread : threads) thread.join();
}

const FormatKernels& format_named(std::string_view name) {
  const FormatKernels* format = find_format(name);
  if (!format) std::abort();
  return *format;
}

// Exactly as large as its contents, so that a sanitizer sees any access beyond them.
std::vector<uint8_t> read_buffer() {
  size_t size;
  if (std::scanf("%zu", &size) != 1 || std::getchar() != '\n') std::abort();
  std::vector<uint8_t> buffer(size);
  if (size && std::fread(buffer.data(), size, 1, stdin) != 1) std::abort();
  return buffer;
}

void read_codebooks() {
  size_t count;
  if (std::scanf("%zu", &count) != 1) std::abort();
  std::vector<std::string> names(count);
  std::vector<std::vector<uint8_t>> values(count);
  std::vector<Codebook> codebooks;
  for (size_t i = 0; i < count; ++i) {
    for (const uint8_t letter : read_buffer()) names[i] += letter;
    values[i] = read_buffer();
    codebooks.push_back({names[i].c_str(), reinterpret_cast<const int8_t*>(values[i].data()),
                         static_cast<int64_t>(values[i].size())});
  }
  if (set_codebooks(codebooks.data(), count)) std::abort();
}

ExpertMatrices stack_of(const std::vector<uint8_t>& packed,
                        const char* format,
                        int64_t experts,
                        int64_t rows,
                        int64_t width) {
  const int64_t stride = packed.size() / experts;
  return {&format_named(format), {packed.data(), rows, stride / rows, width}, stride};
}

}  // namespace

int main() {
  read_codebooks();
  char op[16], name[16];
  int type_index;
  long long rows, row_stride, width, count;
  while (std::scanf("%15s %15s %d %d %lld %lld %lld %lld", op, name, &type_index, &thread_count,
                    &rows, &row_stride, &width, &count) == 8) {
    const auto packed = read_buffer(), input = read_buffer(), bias = read_buffer();
    const auto type = static_cast<FloatType>(type_index);
    const PackedMatrix weight{packed.data(), rows, row_stride, width};
    const bool is_linear = std::string_view(op) == "linear";
    // All ones is a NaN in every type, so an output that is never written shows.
    std::vector<uint8_t> out(count * (is_linear ? rows : width) * size_of(type), 0xFF);
    if (const auto activation = activation_named(op)) {
      const auto ids = read_buffer(), weights = read_buffer();
      const int64_t top_k = weights.size() / sizeof(float) / count;
      moe({{reinterpret_cast<const int64_t*>(ids.data()), count, top_k, rows},
           stack_of(packed, name, rows, 2 * row_stride, width),
           stack_of(bias, name, rows, width, row_stride),
           *activation,
           type,
           input.data(),
           reinterpret_cast<const float*>(weights.data()),
           out.data()},
          run_on_threads, thread_count);
    } else if (is_linear) {
      const void* bias_data = bias.empty() ? nullptr : bias.data();
      linear({{{{&format_named(name), weight, bias_data}}}, count, type, input.data(), out.data()},
             run_on_threads);
    } else {
      const auto* ids = input.empty() ? nullptr : reinterpret_cast<const int64_t*>(input.data());
      format_named(name).dequantize({weight, ids, count, type, out.data()}, run_on_threads);
    }
    if (!out.empty()) std::fwrite(out.data(), out.size(), 1, stdout);
    std::fflush(stdout);
  }
}
