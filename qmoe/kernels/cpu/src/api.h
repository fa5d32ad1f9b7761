// The C interface that ../_ops.py calls. It links neither torch nor Python.
//
// Each kernel takes one struct whose fields are all 8 bytes wide, so that Python can fill it with a
// single struct.pack. Arrays are contiguous. Python has checked shapes and dtypes; the kernels
// check index values, before they write anything.
#pragma once

#include <cstdint>

#ifdef _WIN32
#define QMOE_EXPORT extern "C" __declspec(dllexport)
#else
#define QMOE_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace qmoe {

using Index = std::int64_t;

enum class Status : int { ok, bad_value, out_of_memory, failed };

// 4-bit types come low nibble first, and each row starts on a byte. int4 is offset binary and
// int4_signed is two's complement. e8m0 is a scale: the byte b stands for 2^(b - 127). Rows of a
// table's codes are whole blocks, which formats/_tables.py describes.
enum class DType : Index {
  f32,
  f16,
  bf16,
  int8,
  int4,
  int32,
  int64,
  int4_signed,
  fp4,
  fp8,
  hif8,
  e8m0,
  table4,
  table3,
  table2
};

struct Array {
  void* data;  // null when the argument is absent
  DType dtype;
};

// Dense rows that lie `pitch` elements apart, as a slice of a wider array's do.
struct Strided {
  Array array;
  Index pitch;
};

enum class Activations : Index { floating, int8_per_block, int8_per_token };

// A stack of [n, k] matrices: W = (codes + offset) * scale, or the codes alone if they are floats.
struct Weight {
  Array codes;
  Array scale;   // [stack, ceil(n / row_group), ceil(k / group)]
  Array offset;  // like scale
  Index n, k, group, row_group;
  Activations activations;
  DType rounding;     // a 16-bit type rounds W to it as Ascend does; f32 leaves W alone
  Array row_scale{};  // [stack, n], multiplies each row's scales
};

enum class Activation : Index { none, relu, gelu_tanh, gelu, fast_gelu, silu, relu2, sigmoid };

// With V the `window` rows of a group's matrix from `first_row` on: x V^T, or x V if `transposed`.
struct LinearArgs {
  Array out;      // [rows, outputs]: floats, or int8 to round and saturate
  Array x;        // [rows, inputs]: floats, or int8 or int4 codes
  Array x_scale;  // [rows], with codes
  Array bias;     // [groups, outputs]: floats, or int32 to add to the exact integer sums
  Array ends;     // [groups]; absent means one group of all rows
  Weight weight;
  Index rows, groups, first_row, window, transposed;
  Activation activation;
};

// out[g] = a[R]^T b[R], where R are the rows of group g.
struct OuterArgs {
  Array out;   // [groups, n, k]
  Array a, b;  // [rows, n] and [rows, k]
  Array ends;  // [groups]
  Index rows, groups, n, k;
  Index accumulate;  // add to what out holds, which is then fp32
};

// What an input goes through on its way to a weight. Each matrix has `parts` runs of rows, and each
// of those has its own.
struct InputMap {
  Array order;          // [stack * parts, k], int32: the channel for each column
  Array scale, offset;  // [stack * parts], f32: rounding to the values of static int8 codes
  Index parts;          // 0 if there is no map
};

struct MapArgs {
  Array out, x;  // [rows, k]
  InputMap map;
  Index rows, k;
};

// Of the clamped SwiGLU. The plain one has infinity, 1 and 0.
struct Clamp {
  double limit, alpha, up_bias;
};

struct ExpertsArgs {
  Array out, x;                   // [tokens, hidden]
  Array ids, mixing;              // [tokens, top_k]
  Array gate_up_bias, down_bias;  // [experts, n]
  Weight gate_up, down;
  InputMap gate_up_map, down_map;
  Index tokens, top_k, experts;
  Index gated;  // gate_up has the gate's rows and then up's, or else only up's
  Activation activation;
  Clamp clamp;  // with gated SiLU
};

struct RouteArgs {
  Array mixing, ids;       // [tokens, top_k], f32 and int64
  Array x;                 // [tokens, hidden]
  Array bias, correction;  // [experts]: added to the logits, and to the scores that are ranked
  Weight weight;
  Index tokens, top_k, renormalize, sigmoid, groups, top_groups;
  double scale, eps;
};

enum class Scoring : Index { softmax, sigmoid, sqrt_softplus };

// Routing from given logits. A group of experts counts by the sum of its `counted` best ranks.
struct PickArgs {
  Array mixing, ids;     // [tokens, top_k], floats and int32
  Array scores, logits;  // [tokens, experts]; the first is f32
  Array correction;      // [experts], added to the scores that are ranked
  Index tokens, experts, top_k;
  Scoring scoring;
  Index groups, top_groups, counted, renormalize;
  double eps, scale;
};

// Sorts the picks of `experts` experts from `first` on. Ids must be from -1 to `highest`.
struct PlaceArgs {
  Array places;  // [picks], int32: each pick's row, or -1
  Array counts;  // [experts], int64
  Array ids;     // [picks]
  Index picks, first, experts, highest;
  Index capacity;  // rows of each expert; 0 means as many as it needs
};

// out[places[t, j]] = x[t] where that is a row. The other rows are zeros.
struct SpreadArgs {
  Array out, x;  // [rows, row_bytes] and [tokens, row_bytes]
  Array places;  // [tokens, top_k]
  Index rows, tokens, top_k, row_bytes;
};

// out[t] = the sum over j of mixing[t, j] * x[places[t, j]].
struct MixArgs {
  Array out, x;          // [tokens, width] and [rows, width]
  Array places, mixing;  // [tokens, top_k]
  Index rows, tokens, top_k, width;
  Index dropping;  // skip a weight of 0, a place of -1, and places from `rows` to tokens * top_k
};

struct EmbeddingArgs {
  Array out;  // [count, k]
  Array ids;  // [count]
  Weight weight;
  Index count;
};

struct RoundArgs {
  Array source;   // [rows, k]
  Weight weight;  // its codes and scales are written
  Index rows;
};

// Where a row of x has its gate. Without one the row is quantized as it is.
enum class Gate : Index { none, first, second, even };

// The second and the fourth are Ascend's: they return 1 / scale, and divide by `smooth`.
enum class Scaling : Index { dynamic, dynamic_multiplier, fixed, fixed_divisor };

struct QuantizeArgs {
  Array codes;               // [rows, width], int8 or int4
  Array scale;               // [rows], f32; without it nothing is rounded, and `codes` are floats
  Array x;                   // [rows, 2 * width], or [rows, width] without a gate
  Array smooth, offset;      // [groups, width]
  Array ends;                // [groups]; absent means one group of all rows
  Array weight_scale, bias;  // [groups, 2 * width], to dequantize an int32 x
  Array x_scale;             // [rows], likewise
  Index rows, width, groups;
  Gate gate;
  Scaling scaling;
  Clamp clamp;
};

// Ties go to even in the first, and away from zero in the second.
enum class Rounding : Index { rint, round, floor };

struct MicroscaleArgs {
  Array codes;  // [rows, width] bytes, or half as many if packed
  Array scale;  // [rows, ceil(width / block) rounded up to even], e8m0
  Array x;      // [rows, width]
  Index rows, width, block, packed;
  Rounding rounding;
  Index bits, mantissa, least_exponent;   // of the codes, as is `largest`
  double largest, fit_under, least_amax;  // a `fit_under` of 0 means OCP's scales
};

struct NormArgs {
  Array out;     // [rows, width]
  Array weight;  // [width]
  Strided x;
  Index rows, width, groups;
  double eps, offset;  // the offset is added to the weight
};

struct AddArgs {
  Array out, x, y;  // [count]: out = x + alpha * y, where x may be absent
  Index count;
  double alpha;
};

enum class Elementwise : Index { copy, add, sub, mul, div, rsqrt };

// An array of four dimensions, with the elements in a step along each. The last step is 1 or 0.
struct Stepped {
  Array array;
  Index steps[4];
};

struct ElementwiseArgs {
  Stepped out, x, y;
  Index sizes[4];
  Elementwise operation;
  double constant;  // stands for y, if that is absent
};

struct GateArgs {
  Array out;        // [rows, width]: out = x * activation(gate), where x may be absent
  Strided x, gate;  // the gate's rows have one value if `per_row`
  Index rows, width, per_row;
  Activation activation;
};

// Sequence b's state after n tokens is values[rows[b], n % slots], or zeros if n is 0.
struct StateSlots {
  Array values;                 // [sequences, slots, ...], f32
  Array rows, starts, lengths;  // [batch]; without rows no state is kept, and lengths may be absent
  Index sequences, slots;
};

struct ConvArgs {
  Array out;           // [batch, length, channels]
  Array weight, bias;  // [channels, taps] and [channels]
  Strided x;
  StateSlots state;  // [taps - 1, channels] each
  Index batch, length, channels, taps;
  Activation activation;
};

// The gated delta rule, or without beta Mamba2's scan.
struct ScanArgs {
  Array out;                   // [batch, length, heads, value_dim]
  Array a_log, dt_bias, skip;  // [heads]
  Strided q, k, v, dt, beta;   // a row is all heads of a token
  StateSlots state;            // [heads, key_dim, value_dim] each
  Index batch, length, heads, value_dim, key_heads, key_dim;
  double dt_min, dt_max, l2_eps;
};

struct AttentionArgs {
  Array out, q;        // [batch, length, heads, dim]
  Array k, v;          // [batch, length, kv_heads, dim]
  Array keys, values;  // the cache: [blocks, kv_heads, block_size, dim]; int8 adds an f32 scale
  Array frequencies;   // [pairs], f32: RoPE rotates the first 2 * pairs channels
  Array sinks;         // [heads]
  Array table;         // [batch, table_width]: each sequence's blocks
  Array start;         // [batch]: its length so far
  Index batch, length, heads, kv_heads, dim, pairs, blocks, block_size, table_width;
  Index window;   // keys that a query sees, its own included; 0 means all
  Index rolling;  // positions beyond a sequence's blocks wrap around
  double scale, amplitude;
};

// Which rows of the queries and of the keys belong to each sequence.
struct SequenceLayout {
  Array query_lengths, key_lengths;  // [batch]: counts, or ends where packed; absent means full
  Array block_table;                 // [batch, table_width], if the keys are paged
  Index batch, query_rows, key_rows;
  Index table_width;               // -1 without a table
  Index query_stride, key_stride;  // rows per sequence or per block; -1 means packed
  Index causal;
};

struct IndexerArgs {
  Array indices;               // [query_rows, top_k], int32
  Array query, key;            // [query_rows, heads, dim] and [key_rows, dim]
  Array weights, query_scale;  // [query_rows, heads]
  Array key_scale;             // [key_rows]
  SequenceLayout layout;
  Index heads, dim, top_k, round_fp16;
};

struct SparseAttentionArgs {
  Array out;                   // [query_rows, heads, value_dim]
  Array peak, total;           // [query_rows, heads], f32: the softmax's largest score and its sum
  Array query, query_rope;     // [query_rows, heads, dim or rope_dim]
  Array key, key_rope, value;  // [key_rows, dim or rope_dim or value_dim]
  Array indices;               // [query_rows, entries]
  Array sinks;                 // [heads]
  SequenceLayout layout;
  Index heads, dim, rope_dim, value_dim, entries, keys_per_entry;
  double scale;
};

// Reads `count` bytes of memory, or without any makes `count` products of a weight and an int8.
struct LimitArgs {
  Array memory;
  Index count;
  Index runs, ahead;  // places that each thread reads side by side, and how far it prefetches
  Index bits;         // of the weights: 4, 8, or 32 for fp32 times fp32
};

// out[row] is the first place of that row's largest value, or -1 if that is NaN or infinite.
struct ArgmaxArgs {
  Array out, x;  // [rows], int64, and [rows, width]
  Index rows, width;
};

// A Python object, its type's tp_traverse, and how many objects that visits.
struct WatchedObject {
  void* object;
  int (*traverse)(void*, int (*visit)(void*, void*), void*);
  Index count;
};

struct WatchedTensor {
  void *object, *impl, *data;
  Index size, contiguous;
};

// The status is bad_value if anything is no longer as these tables have it.
struct FingerprintArgs {
  const WatchedObject* objects;
  void* const* referents;  // of each object in turn
  const WatchedTensor* tensors;
  Index object_count, tensor_count;
  void* impl_name;  // of the attribute that holds a tensor's `impl`
  // The stable C functions of Python, and then of torch, whose handle points to an `impl`.
  void* (*get_attribute)(void*, void*);
  void* (*as_pointer)(void*);
  void (*release)(void*);
  std::int32_t (*data_ptr)(void*, void**);
  std::int32_t (*numel)(void*, Index*);
  std::int32_t (*is_contiguous)(void*, bool*);
};

// qmoe_replay takes an Index, then that many of these.
struct Call {
  Status (*kernel)(const void*);
  const void* args;
};

// Makes a tape's calls on one thread, with the tasks that `threads` would get, and times each task
// and each serial stretch between two loops.
struct TraceArgs {
  Array spans;  // [room, 3], int64: the call, its loop from 1 on or 0 if serial, and nanoseconds
  Index room, threads;
  const void* calls;  // as for qmoe_replay
};

// torch's stable C functions torch_parallel_for and torch_get_num_threads.
using ParallelFor = std::int32_t (*)(Index, Index, Index, void (*)(Index, Index, void*), void*);
using ThreadCount = std::int32_t (*)(std::uint32_t*);

QMOE_EXPORT std::uint32_t qmoe_api_checksum();
QMOE_EXPORT void qmoe_use_pool(ParallelFor, ThreadCount);

// Each takes the struct of its name.
QMOE_EXPORT Status qmoe_linear(const void*);
QMOE_EXPORT Status qmoe_outer(const void*);
QMOE_EXPORT Status qmoe_experts(const void*);
QMOE_EXPORT Status qmoe_map_input(const void*);
QMOE_EXPORT Status qmoe_route(const void*);
QMOE_EXPORT Status qmoe_pick(const void*);
QMOE_EXPORT Status qmoe_place(const void*);
QMOE_EXPORT Status qmoe_spread(const void*);
QMOE_EXPORT Status qmoe_mix(const void*);
QMOE_EXPORT Status qmoe_embedding(const void*);
QMOE_EXPORT Status qmoe_round_weight(const void*);
QMOE_EXPORT Status qmoe_quantize(const void*);
QMOE_EXPORT Status qmoe_rms_norm(const void*);
QMOE_EXPORT Status qmoe_add_scaled(const void*);
QMOE_EXPORT Status qmoe_elementwise(const void*);
QMOE_EXPORT Status qmoe_gate(const void*);
QMOE_EXPORT Status qmoe_microscale(const void*);
QMOE_EXPORT Status qmoe_causal_conv(const void*);
QMOE_EXPORT Status qmoe_scan(const void*);
QMOE_EXPORT Status qmoe_attention(const void*);
QMOE_EXPORT Status qmoe_indexer(const void*);
QMOE_EXPORT Status qmoe_sparse_attention(const void*);
QMOE_EXPORT Status qmoe_limit(const void*);
QMOE_EXPORT Status qmoe_argmax(const void*);
QMOE_EXPORT Status qmoe_fingerprint(const void*);

QMOE_EXPORT Status qmoe_replay(const void*);
QMOE_EXPORT Status qmoe_trace(const void*);

}  // namespace qmoe
