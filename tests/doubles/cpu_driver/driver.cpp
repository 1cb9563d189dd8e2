// Runs the CPU kernels without torch. Standard input starts with the number of codebooks, and for
// each a buffer with its format's name and one with its values. A buffer follows a line with its
// size. A request is then the line
//
//   OP TYPE THREADS RESULT_VALUES
//
// and the words and buffers that the op's function below reads. The result's bytes go to standard
// output.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "cpu/parallel.h"
#include "generated/ops.h"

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

std::string read_word() {
  char word[32];
  if (std::scanf("%31s", word) != 1) std::abort();
  return word;
}

int64_t read_integer() {
  return std::stoll(read_word());
}

const FormatKernels* read_format() {
  const FormatKernels* format = find_format(read_word());
  if (!format) std::abort();
  return format;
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

// Operands are read in braced lists, whose order of evaluation is fixed.
class Request {
 public:
  Request()
      : type_(static_cast<FloatType>(read_integer())),
        pool_{run_on_threads, thread_count = static_cast<int>(read_integer())},
        // All ones is a NaN in every type, so an output that is never written shows.
        out_(read_integer() * size_of(type_), 0xFF) {}

  void linear() {
    LinearArgs args{{}, read_integer(), type_, array(), out_.data(), norm()};
    args.gate = activation_named(read_word());
    args.residual = array();
    args.scale = std::stof(read_word());
    const int64_t count = read_integer();
    for (int64_t i = 0; i < count; ++i) args.projections[i] = {read_format(), matrix(), array()};
    metalq::linear(args, pool_);
  }

  void dequantize() {
    const FormatKernels* format = read_format();
    format->dequantize({matrix(), array<int64_t>(), read_integer(), type_, out_.data()}, pool_);
  }

  void moe() {
    const Choices choices{array<int64_t>(), read_integer(), read_integer(), read_integer()};
    metalq::moe({choices, stack(), stack(), activation_named(read_word()).value(), type_, array(),
                 array<float>(), out_.data()},
                pool_);
  }

  void rms_norm() { metalq::rms_norm({rows(), read_integer(), norm(), type_, out_.data()}, pool_); }

  void rotary() {
    metalq::rotary({rows(), rows(), rows(), read_integer(), read_integer(), type_, out_.data()},
                   pool_);
  }

  // The result is the bytes of the key codes, the value codes and the scales.
  void kv_append() {
    const size_t first = buffers_.size();
    metalq::kv_append({cache(), type_, rows(), rows(), array<bool>()}, pool_);
    out_.clear();
    append_buffers(first, 3);
  }

  void kv_attention() {
    metalq::kv_attention({cache(), type_, rows(), array(), std::stof(read_word()), read_integer(),
                          std::stof(read_word()), out_.data()},
                         pool_);
  }

  // The caches' bytes follow the result's.
  void float_attention() {
    const size_t key_cache = buffers_.size() + 3;
    const auto real = [] { return std::stof(read_word()); };
    metalq::float_attention(
        {type_,          read_integer(), read_integer(), read_integer(), read_integer(),
         rows(),         array(),        array(),        read_integer(), array<bool>(),
         read_integer(), real(),         read_integer(), real(),         array(),
         rows(),         rows(),         array(),        array(),        read_integer(),
         read_integer(), norm(),         norm(),         norm(),         out_.data()},
        pool_);
    append_buffers(key_cache, 2);
  }

  void latent() {
    // Each of the four rows has three buffers.
    const size_t latent_cache = buffers_.size() + 12;
    metalq::latent_attention({type_,
                              rows(),
                              rows(),
                              rows(),
                              rows(),
                              array(),
                              array(),
                              read_integer(),
                              read_integer(),
                              read_integer(),
                              read_integer(),
                              read_integer(),
                              array<bool>(),
                              read_integer(),
                              read_format(),
                              matrix(),
                              std::stof(read_word()),
                              norm(),
                              array<float>(),
                              array<float>(),
                              read_integer() != 0,
                              out_.data()},
                             pool_);
    append_buffers(latent_cache, 2);
  }

  void kv_read() {
    metalq::kv_read({array(), array<float>(), read_integer(), read_integer(),
                     reinterpret_cast<float*>(out_.data())},
                    pool_);
  }

  // The result is the bytes of `chosen`.
  void choose() {
    out_ = read_buffer();
    const auto real = [] { return std::stod(read_word()); };
    metalq::choose_tokens(
        {array(), type_, read_integer(), read_integer(), read_integer(),
         reinterpret_cast<int64_t*>(out_.data()), array<int64_t>(), read_integer(), read_integer(),
         array<float>(), Sampling{real(), read_integer(), real(), real()}},
        pool_);
  }

  void reply() const {
    if (!out_.empty()) std::fwrite(out_.data(), out_.size(), 1, stdout);
    std::fflush(stdout);
  }

 private:
  void append_buffers(size_t first, size_t count) {
    for (size_t i = first; i < first + count; ++i) {
      out_.insert(out_.end(), buffers_[i].begin(), buffers_[i].end());
    }
  }

  // Null if it is empty.
  template <class T = uint8_t>
  T* array() {
    std::vector<uint8_t>& buffer = buffers_.emplace_back(read_buffer());
    return buffer.empty() ? nullptr : reinterpret_cast<T*>(buffer.data());
  }

  PackedMatrix matrix() { return {array(), read_integer(), read_integer(), read_integer()}; }
  ExpertMatrices stack() { return {read_format(), matrix(), read_integer()}; }
  Norm norm() { return {array(), std::stof(read_word()), read_integer() != 0}; }
  StridedRows rows() { return {array(), array<int64_t>(), array<int64_t>(), read_integer()}; }
  CacheCodes codes() { return {array(), read_integer()}; }
  PackedCache cache() {
    return {read_integer(), read_integer(), read_integer(),      read_integer(),
            codes(),        codes(),        array<float>(),      read_integer(),
            array<float>(), array<float>(), read_integer() != 0, array<float>(),
            array<float>()};
  }

  FloatType type_;
  ThreadPool pool_;
  std::vector<uint8_t> out_;
  std::vector<std::vector<uint8_t>> buffers_;
};

}  // namespace

int main() {
  const std::map<std::string, void (Request::*)()> ops = {
      {"linear", &Request::linear},
      {"dequantize", &Request::dequantize},
      {"moe", &Request::moe},
      {"rms_norm", &Request::rms_norm},
      {"rotary", &Request::rotary},
      {"choose", &Request::choose},
      {"kv_append", &Request::kv_append},
      {"kv_attention", &Request::kv_attention},
      {"float_attention", &Request::float_attention},
      {"latent", &Request::latent},
      {"kv_read", &Request::kv_read},
  };
  read_codebooks();
  char op[16];
  while (std::scanf("%15s", op) == 1) {
    Request request;
    (request.*ops.at(op))();
    request.reply();
  }
}
