// One small expression over strided tensors, interpreted a block of elements at a time.
#pragma once

#include "../kernels.h"

namespace metalq {

enum class ElementType { kFloat32, kFloat16, kBFloat16, kInt64, kInt32, kBool };

struct StridedArray {
  void* data;
  ElementType type;
  const int64_t* sizes;    // [dims]
  const int64_t* strides;  // [dims], in elements
  int64_t dims;
};

struct ElementwiseArgs {
  static constexpr int kMostInputs = 8;

  StridedArray out;
  std::string_view expression;
  std::string_view reduction;
  StridedArray inputs[kMostInputs];
  int input_count;
};

// False, with nothing written, if the expression is malformed or the shapes do not suit it.
bool elementwise(const ElementwiseArgs& args, ThreadPool pool);

}  // namespace metalq

#ifdef METALQ_ELEMENTWISE_KERNELS

#include <unordered_map>

#include "../expression.h"
#include "../parallel.h"

namespace metalq {
namespace {

using expression::kBlockValues;
using expression::Program;
using expression::Slot;
using expression::Step;

constexpr int kMostDimensions = 4;
constexpr size_t kMostRemembered = 4096;

// The steps before `combining` compute the expression. Those up to `storing` fold the value in
// slot 1 into slot 0, and the rest make slot 0 fit the output.
struct Compiled {
  Program program;
  size_t combining = 0, storing = 0;
};

// A narrow float is rounded as it is stored.
std::string_view cast_before_storing(ElementType type) {
  if (type == ElementType::kBool) return "bool";
  return type <= ElementType::kBFloat16 ? "float32" : "int64";
}

// Null if it is malformed. It lasts until this thread's next call.
const Compiled* compile(const ElementwiseArgs& args) {
  if (!args.reduction.empty() && args.reduction != "sum" && args.reduction != "max") return nullptr;
  unsigned float_inputs = 0;
  for (int i = 0; i < args.input_count; ++i) {
    float_inputs |= unsigned(args.inputs[i].type <= ElementType::kBFloat16) << i;
  }
  thread_local std::unordered_map<std::string, Compiled> remembered;
  thread_local std::string key;
  key = {char(float_inputs), char(args.out.type), args.reduction.empty() ? ' ' : args.reduction[0]};
  key += args.expression;
  if (const auto found = remembered.find(key); found != remembered.end()) return &found->second;

  Compiled compiled{Program(float_inputs)};
  Program& program = compiled.program;
  if (!program.add_words(args.expression) || program.depth() != 1) return nullptr;
  compiled.combining = program.steps.size();
  if (!args.reduction.empty()) {
    program.repeat_kind();
    program.add(args.reduction == "sum" ? "add" : "max");
  }
  compiled.storing = program.steps.size();
  program.add(cast_before_storing(args.out.type));
  if (remembered.size() >= kMostRemembered) remembered.clear();
  return &remembered.emplace(key, std::move(compiled)).first->second;
}

struct Operand {
  void* data;
  ElementType type;
  int64_t strides[kMostDimensions];  // from the innermost on
  int64_t reduced_stride;
  int64_t rows, row_stride;  // along which `take` selects
};

// The dimensions run from the innermost on, merged wherever every operand allows.
struct Layout {
  int dims = 0;
  int64_t sizes[kMostDimensions] = {1, 1, 1, 1};
  int64_t count = 1;
  int64_t reduced = 1;
  Operand operands[1 + ElementwiseArgs::kMostInputs];  // the output first
};

// False if the shapes do not suit the program.
bool lay_out(const ElementwiseArgs& args, const Program& program, Layout& layout) {
  const StridedArray& out = args.out;
  const bool reduces = !args.reduction.empty();
  if (out.dims > kMostDimensions || (reduces && args.input_count == 0)) return false;
  if ((program.loaded | program.taken) >> args.input_count) return false;
  if (program.loaded & program.taken) return false;

  const int64_t* strides[1 + ElementwiseArgs::kMostInputs] = {out.strides};
  layout.operands[0] = {out.data, out.type, {}, 0, 0, 0};
  for (int i = 0; i < args.input_count; ++i) {
    const StridedArray& x = args.inputs[i];
    const int first = program.taken >> i & 1;
    if (x.dims != first + out.dims + reduces || (first && x.sizes[0] == 0)) return false;
    if (!std::equal(out.sizes, out.sizes + out.dims, x.sizes + first)) return false;
    Operand& operand = layout.operands[1 + i] = {x.data, x.type, {}, 0, 0, 0};
    if (first) {
      operand.rows = x.sizes[0];
      operand.row_stride = x.strides[0];
    }
    if (reduces) {
      if (i == 0) layout.reduced = x.sizes[x.dims - 1];
      if (x.sizes[x.dims - 1] != layout.reduced) return false;
      operand.reduced_stride = x.strides[x.dims - 1];
    }
    strides[1 + i] = x.strides + first;
  }

  bool repeats = false;
  for (int64_t dim = out.dims - 1; dim >= 0; --dim) {
    layout.count *= out.sizes[dim];
    if (out.sizes[dim] == 1) continue;
    repeats |= out.strides[dim] == 0;
    const int last = layout.dims - 1;
    bool merges = last >= 0;
    for (int i = 0; merges && i <= args.input_count; ++i) {
      merges = strides[i][dim] == layout.operands[i].strides[last] * layout.sizes[last];
    }
    if (!merges) {
      for (int i = 0; i <= args.input_count; ++i) {
        layout.operands[i].strides[layout.dims] = strides[i][dim];
      }
      ++layout.dims;
    }
    layout.sizes[layout.dims - 1] *= out.sizes[dim];
  }
  return layout.reduced > 0 && layout.reduced <= INT32_MAX && layout.count <= INT32_MAX &&
         !(repeats && layout.count > 0);
}

// Consecutive elements, as runs along the innermost dimension.
class Block {
 public:
  const int count;

  Block(const Layout& layout, int64_t first, int count) : count(count) {
    int64_t place[kMostDimensions] = {};
    for (int dim = 0; first > 0; first /= layout.sizes[dim++]) {
      place[dim] = first % layout.sizes[dim];
    }
    for (int done = 0; done < count; ++run_count_) {
      Run& run = runs_[run_count_];
      std::copy_n(place, kMostDimensions, run.place);
      run.length = int(std::min<int64_t>(count - done, layout.sizes[0] - place[0]));
      done += run.length;
      place[0] = 0;
      for (int dim = 1; dim < layout.dims && ++place[dim] == layout.sizes[dim]; ++dim) {
        place[dim] = 0;
      }
    }
  }

  bool is_dense_in(const Operand& x) const { return run_count_ == 1 && x.strides[0] == 1; }

  // Calls body(the run's memory, its first element in the block, its length).
  template <class T, class Body>
  void for_each_run(const Operand& operand, int64_t turn, Body body) const {
    int first = 0;
    for (const Run* run = runs_; run < runs_ + run_count_; first += run++->length) {
      int64_t offset = turn * operand.reduced_stride;
      for (int dim = 0; dim < kMostDimensions; ++dim) {
        offset += run->place[dim] * operand.strides[dim];
      }
      body(static_cast<T*>(operand.data) + offset, first, run->length);
    }
  }

 private:
  struct Run {
    int64_t place[kMostDimensions];
    int length;
  };

  Run runs_[kBlockValues];
  int run_count_ = 0;
};

// `rows` is null for a plain load. It may be `values` itself.
template <class Stored, class Value>
void gather(const Operand& x,
            const Block& block,
            int64_t turn,
            const int64_t* rows,
            Value missing,
            Value* values) {
  const int64_t stride = x.strides[0], row_count = x.rows, row_stride = x.row_stride;
  block.for_each_run<const Stored>(x, turn, [&](const Stored* source, int first, int length) {
    Value* target = values + first;
    if (rows) {
      for (int i = 0; i < length; ++i) {
        const int64_t row = rows[first + i];
        target[i] = row >= 0 && row < row_count ? source[row * row_stride + i * stride] : missing;
      }
    } else if (stride == 1) {
      std::copy_n(source, length, target);
    } else if (stride == 0) {
      std::fill_n(target, length, Value(*source));
    } else {
      for (int i = 0; i < length; ++i) target[i] = source[i * stride];
    }
  });
}

template <class Stored, class Value>
void scatter(const Operand& out, const Block& block, const Value* values) {
  const int64_t stride = out.strides[0];
  block.for_each_run<Stored>(out, 0, [&](Stored* target, int first, int length) {
    if (stride == 1) {
      std::copy_n(values + first, length, target);
    } else {
      for (int i = 0; i < length; ++i) target[i * stride] = Stored(values[first + i]);
    }
  });
}

// With the types known, the loop has no branch.
template <FloatType kFrom, FloatType kTo>
METALQ_INLINE void convert_run(const void* source, void* target, int count) {
  for_each_vector(count, [&](int64_t i, int lanes) {
    const Floats values = load_floats(element(source, kFrom, i), kFrom, lanes);
    store_floats(element(target, kTo, i), kTo, values, lanes);
  });
}

template <FloatType kType>
void load_narrow(
    const Operand& x, const Block& block, int64_t turn, const int64_t* rows, float* values) {
  if (!rows && block.is_dense_in(x)) {
    return block.for_each_run<const uint16_t>(x, turn, [&](const void* source, int, int length) {
      convert_run<kType, FloatType::kFloat32>(source, values, length);
    });
  }
  constexpr uint16_t kNanInEither = 0x7FFF;
  uint16_t narrow[kBlockValues];
  gather<uint16_t, uint16_t>(x, block, turn, rows, kNanInEither, narrow);
  convert_run<kType, FloatType::kFloat32>(narrow, values, block.count);
}

template <FloatType kType>
void store_narrow(const Operand& out, const Block& block, const float* values) {
  if (block.is_dense_in(out)) {
    return block.for_each_run<uint16_t>(out, 0, [&](void* target, int, int length) {
      convert_run<FloatType::kFloat32, kType>(values, target, length);
    });
  }
  uint16_t narrow[kBlockValues];
  convert_run<FloatType::kFloat32, kType>(values, narrow, block.count);
  scatter<uint16_t>(out, block, narrow);
}

void load(const Operand& x, const Block& block, int64_t turn, const int64_t* rows, Slot& slot) {
  switch (x.type) {
    case ElementType::kFloat32:
      return gather<float, float>(x, block, turn, rows, NAN, slot.floats);
    case ElementType::kInt64:
      return gather<int64_t, int64_t>(x, block, turn, rows, 0, slot.integers);
    case ElementType::kInt32:
      return gather<int32_t, int64_t>(x, block, turn, rows, 0, slot.integers);
    case ElementType::kBool:
      return gather<uint8_t, int64_t>(x, block, turn, rows, 0, slot.integers);
    case ElementType::kFloat16:
      return load_narrow<FloatType::kFloat16>(x, block, turn, rows, slot.floats);
    case ElementType::kBFloat16:
      return load_narrow<FloatType::kBFloat16>(x, block, turn, rows, slot.floats);
  }
}

void store(const Operand& out, const Block& block, const Slot& slot) {
  switch (out.type) {
    case ElementType::kFloat32:
      return scatter<float>(out, block, slot.floats);
    case ElementType::kInt64:
      return scatter<int64_t>(out, block, slot.integers);
    case ElementType::kInt32:
      return scatter<int32_t>(out, block, slot.integers);
    case ElementType::kBool:
      return scatter<uint8_t>(out, block, slot.integers);
    case ElementType::kFloat16:
      return store_narrow<FloatType::kFloat16>(out, block, slot.floats);
    case ElementType::kBFloat16:
      return store_narrow<FloatType::kBFloat16>(out, block, slot.floats);
  }
}

void compute(const Compiled& compiled, const Layout& layout, const Block& block) {
  Slot stack[1 + expression::kDeepest];
  const auto run = [&](size_t begin, size_t end, Slot* bottom, int64_t turn) {
    for (size_t i = begin; i < end; ++i) {
      const Step& step = compiled.program.steps[i];
      Slot& slot = bottom[step.slot];
      if (step.action == Step::kApply) {
        step.function(&slot, block.count);
      } else if (step.action == Step::kFloat) {
        std::fill_n(slot.floats, block.count, step.real);
      } else if (step.action == Step::kInteger) {
        std::fill_n(slot.integers, block.count, step.integer);
      } else {
        const int64_t* rows = step.action == Step::kTake ? slot.integers : nullptr;
        load(layout.operands[1 + step.integer], block, turn, rows, slot);
      }
    }
  };
  run(0, compiled.combining, stack, 0);
  for (int64_t turn = 1; turn < layout.reduced; ++turn) {
    run(0, compiled.combining, stack + 1, turn);
    run(compiled.combining, compiled.storing, stack, turn);
  }
  run(compiled.storing, compiled.program.steps.size(), stack, 0);
  store(layout.operands[0], block, stack[0]);
}

}  // namespace

bool elementwise(const ElementwiseArgs& args, ThreadPool pool) {
  const Compiled* compiled = compile(args);
  Layout layout;
  if (!compiled || !lay_out(args, compiled->program, layout)) return false;
  const int64_t block_cycles = (compiled->storing * layout.reduced + 1) * kBlockValues / 2;
  const int64_t blocks = divide_up(layout.count, kBlockValues);
  parallel_for(pool, blocks, block_cycles, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kBlockValues; first < end * kBlockValues; first += kBlockValues) {
      const int count = int(std::min<int64_t>(kBlockValues, layout.count - first));
      compute(*compiled, layout, Block(layout, first, count));
    }
  });
  return true;
}

}  // namespace metalq

#endif  // METALQ_ELEMENTWISE_KERNELS

#ifdef METALQ_WITH_TORCH

#include "../tensors.h"

namespace metalq {

// False if it is not one that the kernel can read.
inline bool take_array(const at::Tensor& tensor, StridedArray& array) {
  // In ElementType's order.
  constexpr at::ScalarType kDtypes[] = {at::kFloat, at::kHalf, at::kBFloat16,
                                        at::kLong,  at::kInt,  at::kBool};
  if (!is_dense_cpu(tensor)) return false;
  const auto* dtype = std::find(std::begin(kDtypes), std::end(kDtypes), tensor.scalar_type());
  if (dtype == std::end(kDtypes)) return false;
  array = {const_cast<void*>(tensor.const_data_ptr()), ElementType(dtype - kDtypes),
           tensor.sizes().data(), tensor.strides().data(), tensor.dim()};
  return true;
}

// out, expression, reduction, x0 to x7
inline at::Tensor elementwise_op(Arguments arguments) {
  const at::Tensor& out = arguments[0].toTensor();
  ElementwiseArgs args;
  if (!take_array(out, args.out)) return {};
  // This ends a lazy clone's sharing, so it comes before an input that may be the same tensor.
  args.out.data = out.mutable_data_ptr();
  args.expression = arguments[1].toStringRef();
  args.reduction = arguments[2].toStringRef();
  args.input_count = 0;
  for (int i = 0; i < ElementwiseArgs::kMostInputs; ++i) {
    const c10::IValue& x = arguments[3 + i];
    if (x.isNone() || !x.toTensor().defined()) continue;
    if (i != args.input_count++ || !take_array(x.toTensor(), args.inputs[i])) return {};
  }
  if (!elementwise(args, torch_threads())) return {};
  return at::detail::empty_cpu({0}, out.scalar_type());
}

const Operator<elementwise_op> kElementwise("_elementwise");

}  // namespace metalq

#endif  // METALQ_WITH_TORCH
