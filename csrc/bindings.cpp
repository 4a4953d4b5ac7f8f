// outrider._core. Every shape and index is checked here or one call below, before it is used.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstring>

#include "executor/program.h"
#include "ops/ranking.h"
#include "ops/truncation.h"
#include "require.h"
#include "scalar.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace outrider;

namespace {

template <class T, size_t Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

template <class A>
auto aligned(const A& array, size_t to = alignof(typename A::Scalar)) {
  require(reinterpret_cast<uintptr_t>(array.data()) % to == 0, "an array is not aligned");
  return array.data();
}

// The array keeps `values` alive.
template <class T, class Values>
nb::ndarray<nb::numpy, T> to_numpy(std::shared_ptr<Values> values,
                                   std::initializer_list<size_t> shape,
                                   std::initializer_list<int64_t> strides = {}) {
  using Shared = std::shared_ptr<Values>;
  nb::capsule owner(new Shared(values), [](void* p) noexcept { delete static_cast<Shared*>(p); });
  return {values->data(), shape, owner, strides};
}

template <class T>
nb::ndarray<nb::numpy, T> to_numpy(std::vector<T> values, std::initializer_list<size_t> shape) {
  values.reserve(1);  // an empty array still needs an address
  return to_numpy<T>(std::make_shared<std::vector<T>>(std::move(values)), shape);
}

int vocabulary_size(const Array<const float, 1>& logits) {
  require(logits.size() > 0 && logits.size() <= kLargestSide, "from 1 to 2^24 logits");
  return int(logits.size());
}

// Touches every cache line, along several streams, but computes nothing: the floor of a pass's
// time.
unsigned read_through(Pool& pool, const uint8_t* bytes, size_t size) {
  constexpr size_t kTask = 1 << 18, kStripes = 4, kLead = 640;
  const size_t stripe = size / kStripes;
  std::atomic<unsigned> total{0};
  pool.run(int((stripe + kTask - 1) / kTask), [&](int task, int) {
    unsigned sum = 0;
    for (size_t at = task * kTask; at < std::min(stripe, (task + 1) * kTask); at += 64) {
      for (size_t s = 0; s < kStripes; ++s) {
        __builtin_prefetch(
            reinterpret_cast<const void*>(uintptr_t(bytes) + s * stripe + at + kLead));
        sum += bytes[s * stripe + at];
      }
    }
    total += sum;
  });
  return total;
}

// Keeps every thread multiplying for some milliseconds, and returns the pairs of bytes: the other
// floor of a pass's time.
int64_t multiply_in_registers(const std::string& kernels, Pool& pool) {
  const Kernels& set = find_kernels(kernels);
  std::atomic<int64_t> pairs{0};
  nb::gil_scoped_release release;
  pool.run(64 * pool.size(), [&](int, int) { pairs += set.multiply_in_registers(50'000); });
  return pairs;
}

nb::ndarray<nb::numpy, float> to_numpy(Output out) {
  return to_numpy<float>(std::move(out.values), {out.rows, out.width}, {int64_t(out.stride), 1});
}

auto run_program(Program& program, const std::vector<Segment>& segments,
                 const std::vector<int>& stages,
                 const std::vector<std::pair<int, Array<const float, 2>>>& given,
                 const std::vector<Tap>& wanted) {
  std::vector<Input> inputs;
  for (const auto& [buffer, x] : given)
    inputs.push_back({buffer, aligned(x), x.shape(0), x.shape(1)});
  std::vector<Output> outputs = [&] {
    nb::gil_scoped_release release;
    return program.run(segments, stages, inputs, wanted);
  }();
  std::vector<nb::ndarray<nb::numpy, float>> arrays;
  for (Output& output : outputs) arrays.push_back(to_numpy(std::move(output)));
  return arrays;
}

auto multiply(const std::string& kernels, Pool& pool, Array<const float, 2> x, const Stack& stack) {
  const size_t rows = x.shape(0), inputs = x.shape(1);
  int64_t outputs = 0;
  for (const Matrix& matrix : stack) outputs += matrix.shape.outputs;
  require(rows > 0 && rows <= kMostRows && inputs <= kLargestSide && outputs > 0 &&
              outputs <= kLargestSide,
          "multiply: the shapes are out of range");
  check_stack(stack, int(outputs), int(inputs));
  std::vector<float> padded(rows * padded_width(inputs));
  const Rows in{padded.data(), padded_width(inputs)};
  for (size_t row = 0; row < rows; ++row) std::copy_n(aligned(x) + row * inputs, inputs, in[row]);
  Buffer out{int(outputs)};
  {
    nb::gil_scoped_release release;
    RowQueue queue(pool);
    Multiplier(find_kernels(kernels), pool)
        .run(queue, int(rows), in, stack, out.rows(int(rows)), false);
  }
  return to_numpy(out.take(int(rows)));
}

// Copies rows of any matrix into places of a q8 one. Each task fills one tile's places.
void copy_rows(Pool& pool, const Matrix& from, Array<const int32_t, 1> rows,
               Array<uint8_t, 1> packed, Array<const int32_t, 1> places) {
  const MatrixShape tile(kQ8, kTile, from.shape.inputs);
  const size_t count = rows.size(), room = packed.size() / tile.bytes() * kTile;
  const std::vector<int> source(aligned(rows), rows.data() + count);
  const std::vector<int> place(aligned(places), places.data() + places.size());
  uint8_t* out = aligned(packed, alignof(Half));
  require(place.size() == count, "a place for each row");
  std::vector<size_t> starts;
  for (size_t i = 0; i < count; ++i) {
    require(source[i] >= 0 && source[i] < from.shape.outputs, "no such row");
    require(place[i] >= 0 && size_t(place[i]) < room && (i == 0 || place[i - 1] < place[i]),
            "the places ascend, within the matrix");
    if (i == 0 || place[i - 1] / kTile != place[i] / kTile) starts.push_back(i);
  }
  starts.push_back(count);
  nb::gil_scoped_release release;
  std::vector<std::vector<float>> values(pool.size(), std::vector<float>(tile.blocks() * kBlock));
  pool.run(int(starts.size()) - 1, [&](int task, int thread) {
    for (size_t i = starts[task]; i < starts[task + 1]; ++i) {
      from.read_row(source[i], values[thread].data());
      replace_row(tile, place[i], values[thread].data(), out);
    }
  });
}

void bind_weights(nb::module_& m) {
  nb::enum_<Format> formats(m, "Format");
  nb::dict by_gguf_name;
  for (int place = 0; place < kFormats; ++place) {
    with_block(Format(place), [&]<class Block>(const Block*) {
      formats.value(Block::kName, Format(place));
      by_gguf_name[Block::kGgufName] = Block::kName;
    });
  }
  m.attr("TILE") = kTile;
  m.attr("GGUF_FORMATS") = by_gguf_name;
  m.def("packed_bytes", [](Format format, int64_t outputs, int64_t inputs) {
    return MatrixShape(format, outputs, inputs).bytes();
  });
  m.def("pack", [](Format format, Array<const float, 2> values) {
    const MatrixShape shape(format, values.shape(0), values.shape(1));
    std::vector<uint8_t> packed(shape.bytes());
    {
      nb::gil_scoped_release release;
      pack(shape, aligned(values), packed.data());
    }
    return to_numpy(std::move(packed), {shape.bytes()});
  });
  m.def("repack", [](Format format, int64_t inputs, Array<const uint8_t, 2> rows) {
    const MatrixShape shape(format, rows.shape(0), inputs);
    std::vector<uint8_t> packed(shape.bytes());
    const bool kept = [&] {
      nb::gil_scoped_release release;
      return repack(shape, rows.data(), rows.size(), packed.data());
    }();
    return kept ? std::optional(to_numpy(std::move(packed), {shape.bytes()})) : std::nullopt;
  });
  m.def("copy_rows", copy_rows, "pool"_a, "matrix"_a, "rows"_a, "packed"_a.noconvert(), "places"_a);
  nb::class_<Matrix>(m, "Matrix")
      .def("__init__",
           [](Matrix* self, Format format, int64_t outputs, int64_t inputs,
              Array<const uint8_t, 1> packed) {
             const MatrixShape shape(format, outputs, inputs);
             require(packed.size() == shape.bytes(), "the bytes do not match the matrix's shape");
             const auto owner = std::make_shared<Array<const uint8_t, 1>>(packed);
             new (self) Matrix{shape, {owner, aligned(packed, alignof(Half))}};
           })
      .def_prop_ro("outputs", [](const Matrix& self) { return self.shape.outputs; })
      .def_prop_ro("inputs", [](const Matrix& self) { return self.shape.inputs; })
      .def("rows", &Matrix::rows)
      .def("row", [](const Matrix& self, int output) {
        require(output >= 0 && output < self.shape.outputs, "no such row");
        std::vector<float> values(self.shape.inputs);
        self.read_row(output, values.data());
        return to_numpy(std::move(values), {size_t(self.shape.inputs)});
      });
}

template <class Block>
nb::ndarray<nb::numpy, uint8_t> own_bytes(const Block& block) {
  return {reinterpret_cast<uint8_t*>(block.data()), {size_t(block.shape().bytes())}};
}

void bind_caches(nb::module_& m) {
  m.attr("PAGE_SLOTS") = kPageSlots;
  nb::class_<PageShape>(m, "PageShape")
      .def(nb::init<int, int, int, int>(), "layers"_a, "kv_heads"_a, "head_size"_a, "bits"_a = 16)
      .def_prop_ro("bytes", &PageShape::bytes);
  nb::class_<Page>(m, "Page")
      .def(nb::init<const PageShape&>())
      .def("copy_from", &Page::copy_from)
      .def("bytes", own_bytes<Page>, nb::rv_policy::reference_internal);
  nb::class_<PageList>(m, "PageList").def(nb::init_implicit<PageTable>());
  m.def("gather_slots", gather_slots);
  m.attr("MOST_TAPS") = kMostTaps;
  nb::class_<RecurrentShape>(m, "RecurrentShape")
      .def(nb::init<int, int, int, int, int, int, int, bool>())
      .def_prop_ro("bytes", &RecurrentShape::bytes)
      .def_prop_ro("record_bytes", &RecurrentShape::record_bytes);
  nb::class_<RecurrentState>(m, "RecurrentState")
      .def(nb::init<const RecurrentShape&>())
      .def("copy_from", &RecurrentState::copy_from)
      .def("bytes", own_bytes<RecurrentState>, nb::rv_policy::reference_internal)
      .def("free_records", &RecurrentState::free_records)
      .def("commit", [](RecurrentState& self, const std::vector<int>& records,
                        const std::string& kernels, Pool& pool) {
        nb::gil_scoped_release release;
        self.commit(records, find_kernels(kernels), pool);
      });
}

void bind_program(nb::module_& m) {
  m.attr("ARITHMETIC") = kArithmetic;
  m.attr("MOST_ROWS") = kMostRows;
  m.def("kernel_sets", [] {
    std::vector<std::string> names;
    for (const Kernels& set : usable_kernels()) names.push_back(set.name);
    return names;
  });
  nb::class_<MemoryNode>(m, "MemoryNode").def(nb::init<int, std::vector<int>>());
  nb::class_<Recording>(m, "Recording")
      .def_ro("start", &Recording::start)
      .def_ro("ends", &Recording::ends);
  nb::class_<Pool>(m, "Pool")
      .def(nb::init<int, std::vector<MemoryNode>>(), "threads"_a, "nodes"_a = nb::list())
      .def("record", &Pool::record)
      .def("take_recordings", &Pool::take_recordings)
      .def("stop", &Pool::stop, nb::call_guard<nb::gil_scoped_release>());
  m.def("read_through", [](Pool& pool, Array<const uint8_t, 1> bytes) {
    nb::gil_scoped_release release;
    return read_through(pool, bytes.data(), bytes.size());
  });
  m.def("multiply_in_registers", multiply_in_registers);
  nb::class_<Segment>(m, "Segment")
      .def(nb::init<std::vector<PageList>, int, std::vector<int>, std::vector<int>,
                    std::vector<int>, int, std::shared_ptr<RecurrentState>, int>(),
           "tables"_a, "committed"_a, "parents"_a, "nodes"_a, "tokens"_a, "outputs"_a,
           "recurrent"_a = nb::none(), "settled"_a = 0)
      .def_rw("offsets", &Segment::offsets)
      .def("add_image_row", [](Segment& self, int row, int following, Array<const float, 1> x) {
        self.image_rows.push_back({row, following, {aligned(x), x.data() + x.size()}});
      });
  nb::class_<AttentionRule>(m, "AttentionRule")
      .def(nb::init<std::vector<double>, float, float, int, float, float, int, bool, int, bool,
                    std::vector<int>>(),
           "frequencies"_a, "magnitude"_a, "scale"_a, "window"_a, "cap"_a, "growth"_a = 0,
           "growth_period"_a = 1, "causal"_a = true, "shift"_a = 0, "whole_images"_a = false,
           "axes"_a = std::vector<int>());
  using Vector = std::vector<float>;
  nb::class_<DecayRule>(m, "DecayRule").def(nb::init<Vector, Vector>());
  nb::class_<Expert>(m, "Expert").def(nb::init<Stack, Stack, Vector, Vector, float>());
  nb::class_<Routing>(m, "Routing").def(nb::init<int, bool, bool, Vector>());
  nb::class_<Activation>(m, "Activation").def(nb::init<bool, float, float>());
  nb::class_<Mixture>(m, "Mixture").def(nb::init<std::vector<Expert>, Routing, Activation>());

  nb::class_<Program>(m, "Program")
      .def(
          "__init__",
          [](Program* self, const std::string& kernels, std::shared_ptr<Pool> pool,
             std::vector<PageShape> tables, int heads, std::optional<RecurrentShape> recurrent) {
            require(pool != nullptr, "a program needs a pool");
            new (self) Program(find_kernels(kernels), std::move(pool), tables, heads, recurrent);
          },
          "kernels"_a, "pool"_a, "tables"_a, "heads"_a, "recurrent"_a = nb::none())
      .def("end_prologue", &Program::end_prologue)
      .def("buffer", &Program::buffer)
      .def("stage", &Program::stage)
      .def("embed", &Program::embed)
      .def("place_images", &Program::place_images)
      .def("add_positions", &Program::add_positions)
      .def("layer_norm", &Program::layer_norm)
      .def("gelu", &Program::gelu)
      .def("rms_norm", &Program::rms_norm)
      .def("multiply", &Program::multiply, "x"_a, "matrices"_a, "out"_a, "accumulate"_a = false)
      .def("mix", &Program::mix)
      .def("add", &Program::add)
      .def("scale", &Program::scale)
      .def("soft_cap", &Program::soft_cap)
      .def("rms_norm_heads", &Program::rms_norm_heads)
      .def("geglu", &Program::geglu)
      .def("add_bias", &Program::add_bias)
      .def("attend", &Program::attend, "qkv"_a, "layer"_a, "rule"_a, "out"_a, "table"_a = 0,
           "sinks"_a = Vector())
      .def("store_keys", &Program::store_keys)
      .def("convolve_rows", &Program::convolve_rows)
      .def("convolve", &Program::convolve)
      .def("delta_rule", &Program::delta_rule)
      .def("times", &Program::times)
      .def("times_sigmoid", &Program::times_sigmoid)
      .def("gather_columns", &Program::gather_columns)
      .def("silu", &Program::silu)
      .def("swiglu", &Program::swiglu)
      .def("keep_output_rows", &Program::keep_output_rows)
      .def("run", run_program);
  m.def("multiply", multiply);
}

void bind_sampling(nb::module_& m) {
  m.def(
      "rank",
      [](Array<const float, 1> logits, int count, double temperature, uint64_t seed,
         uint64_t position, std::optional<Array<const int32_t, 1>> noise_ids, Pool* pool) {
        require(!noise_ids || noise_ids->size() == logits.size(), "one noise id per logit");
        std::vector<std::pair<int, double>> best;
        for (Ranked r : rank(aligned(logits), vocabulary_size(logits), count, temperature, seed,
                             position, noise_ids ? aligned(*noise_ids) : nullptr, pool)) {
          best.emplace_back(r.token, r.score);
        }
        return best;
      },
      "logits"_a, "count"_a, "temperature"_a = 0.0, "seed"_a = 0, "position"_a = 0,
      "noise_ids"_a = nb::none(), "pool"_a = nb::none());
  m.def(
      "truncate",
      [](Array<const float, 1> logits, double temperature, int top_k, double top_p, double min_p,
         Pool* pool) {
        const int size = vocabulary_size(logits);
        std::vector<float> kept(size);
        truncate(sampling_kernels(), aligned(logits), size, {temperature, top_k, top_p, min_p},
                 pool, kept.data());
        return to_numpy(std::move(kept), {size_t(size)});
      },
      "logits"_a, "temperature"_a, "top_k"_a, "top_p"_a, "min_p"_a, "pool"_a = nb::none());
  m.def("exponentiate", [](Array<const float, 1> logits, float scale) {
    const int size = vocabulary_size(logits);
    std::vector<float> weights(size + 8);
    std::copy_n(aligned(logits), size, weights.begin());
    const Softmax sums = sampling_kernels().exponentiate(weights.data(), size, scale);
    return std::pair(to_numpy(std::move(weights), {size_t(size)}),
                     sums.largest * double(scale) + logarithm(sums.total));
  });
}

}  // namespace

NB_MODULE(_core, m) {
  nb::set_leak_warnings(false);  // an engine may well live until the interpreter exits
  bind_weights(m);
  bind_caches(m);
  bind_program(m);
  bind_sampling(m);
}
