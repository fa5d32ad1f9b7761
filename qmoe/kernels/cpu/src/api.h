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

// int4 is offset binary, low nibble first; each row starts on a byte.
enum class DType : Index { f32, f16, bf16, int8, int4, int32, int64 };

struct Array {
  void* data;  // null when the argument is absent
  DType dtype;
};

enum class Activations : Index { floating, int8_per_block, int8_per_token };

// A stack of [n, k] matrices: W = (codes + offset) * scale, or the codes alone if they are floats.
struct Weight {
  Array codes;
  Array scale;   // [stack, n, ceil(k / group)]
  Array offset;  // like scale
  Index n, k, group;
  Activations activations;
  DType rounding;  // a 16-bit type rounds W to it as Ascend does; f32 leaves W alone
};

struct LinearArgs {
  Array out;      // [rows, n]
  Array x;        // [rows, k]: floats, or int8 codes
  Array x_scale;  // [rows], with int8 codes
  Array bias;     // [groups, n]
  Array ends;     // [groups]; absent means one group of all rows
  Weight weight;
  Index rows, groups;
};

struct ExpertsArgs {
  Array out, x;       // [tokens, hidden]
  Array ids, mixing;  // [tokens, top_k]
  Weight gate_up, down;
  Index tokens, top_k, experts;
};

struct RouteArgs {
  Array mixing, ids;  // [tokens, top_k], f32 and int64
  Array x;            // [tokens, hidden]
  Weight weight;
  Index tokens, top_k, renormalize;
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

struct SwigluArgs {
  Array codes;           // [rows, width]
  Array scale;           // [rows], f32
  Array x;               // [rows, 2 * width]
  Array smooth, offset;  // [groups, width]
  Array ends;            // [groups]; absent means one group of all rows
  Index rows, width, groups, dynamic;
};

struct NormArgs {
  Array out, x;  // [rows, width]
  Array weight;  // [width]
  Index rows, width;
  double eps;
};

struct AddArgs {
  Array out, x, y;  // [count]: out = x + alpha * y
  Index count;
  double alpha;
};

struct AttentionArgs {
  Array out, q;        // [batch, length, heads, dim]
  Array k, v;          // [batch, length, kv_heads, dim]
  Array keys, values;  // the cache: [slots, kv_heads, capacity, dim]
  Array frequencies;   // [dim / 2], f32
  Array slot, start;   // [batch]: each sequence's place in the cache, and its length so far
  Index batch, length, heads, kv_heads, dim, slots, capacity;
  double scale;
};

// qmoe_replay takes an Index, then that many of these.
struct Call {
  Status (*kernel)(const void*);
  const void* args;
};

// torch's stable C functions torch_parallel_for and torch_get_num_threads.
using ParallelFor = std::int32_t (*)(Index, Index, Index, void (*)(Index, Index, void*), void*);
using ThreadCount = std::int32_t (*)(std::uint32_t*);

QMOE_EXPORT std::uint32_t qmoe_api_checksum();
QMOE_EXPORT void qmoe_use_pool(ParallelFor, ThreadCount);

// Each takes the struct of its name.
QMOE_EXPORT Status qmoe_linear(const void*);
QMOE_EXPORT Status qmoe_experts(const void*);
QMOE_EXPORT Status qmoe_route(const void*);
QMOE_EXPORT Status qmoe_embedding(const void*);
QMOE_EXPORT Status qmoe_round_weight(const void*);
QMOE_EXPORT Status qmoe_swiglu_quant(const void*);
QMOE_EXPORT Status qmoe_rms_norm(const void*);
QMOE_EXPORT Status qmoe_add_scaled(const void*);
QMOE_EXPORT Status qmoe_attention(const void*);

QMOE_EXPORT Status qmoe_replay(const void*);

}  // namespace qmoe
