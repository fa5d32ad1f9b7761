#include "tape.h"

#include "matmul.h"

namespace qmoe {
namespace {

bool is_dense(const LinearArgs& a) { return !a.ends.data && !a.transposed; }

// Whether a token prepared for one serves the other: this covers all that a TokenCoder looks at.
bool alike(const Weight& a, const Weight& b) {
  return a.codes.dtype == b.codes.dtype && a.k == b.k && a.group == b.group &&
         a.row_group == b.row_group && a.activations == b.activations && a.rounding == b.rounding &&
         !a.scale.data == !b.scale.data && a.scale.dtype == b.scale.dtype &&
         !a.offset.data == !b.offset.data;
}

// A result on a tape is a tensor of its own, so an array that overlaps one begins inside it.
bool reads_result(const LinearArgs& a, const LinearArgs& earlier) {
  auto address = [](Array array) { return reinterpret_cast<std::uintptr_t>(array.data); };
  std::uintptr_t bytes = bytes_of(earlier.out.dtype, earlier.rows * earlier.window);
  const Weight& w = a.weight;
  for (Array input : {a.x, a.x_scale, a.bias, w.codes, w.scale, w.offset, w.row_scale}) {
    if (address(input) - address(earlier.out) < bytes) return true;
  }
  return false;
}

bool can_join(const LinearArgs& a, const LinearArgs& earlier) {
  return is_dense(a) && is_dense(earlier) && a.rows == earlier.rows && a.x.data == earlier.x.data &&
         a.x.dtype == earlier.x.dtype && a.x_scale.data == earlier.x_scale.data &&
         a.x_scale.dtype == earlier.x_scale.dtype && alike(a.weight, earlier.weight) &&
         !reads_result(a, earlier);
}

// Of at most `count` rows from `row` on.
Bytes codes_of_rows(const Weight& w, Index row, Index count) {
  if (row >= w.n) return {};
  Index bytes = bytes_per_row(w);
  return {static_cast<const Byte*>(w.codes.data) + row * bytes, std::min(count, w.n - row) * bytes};
}

}  // namespace

Index Tape::join(Index call, LinearArgs (&maps)[kMostJoined]) const {
  Index count = 0;
  for (; count < kMostJoined && call < size() && (*this)[call].kernel == qmoe_linear; ++count) {
    const LinearArgs& a = maps[count] = unpacked<LinearArgs>((*this)[call++].args);
    if (!std::all_of(maps, maps + count, [&](auto& earlier) { return can_join(a, earlier); }))
      break;
  }
  return count;
}

Status Tape::advance(Index& next) const {
  LinearArgs maps[kMostJoined];
  Call call = (*this)[next];
  Index count = join(next, maps);
  next += std::max<Index>(count, 1);
  if (next < size()) simd::prefetch((*this)[next].args, 0);
  return count ? status_of([&] { linear(maps, count); }) : call.kernel(call.args);
}

Index Tape::next_dense(Index from) const {
  for (; from < size(); ++from) {
    Call call = (*this)[from];
    if (call.kernel == qmoe_route) break;
    if (call.kernel == qmoe_linear && is_dense(unpacked<LinearArgs>(call.args))) break;
  }
  return from;
}

Bytes Tape::codes_of_task(Index call, Index task, Index threads) const {
  if (call < size() && (*this)[call].kernel == qmoe_route) {
    RouteArgs a = unpacked<RouteArgs>((*this)[call].args);
    Index width = columns_per_task(a.weight.n, 1, a.tokens, threads);
    return codes_of_rows(a.weight, task * width, width);
  }
  LinearArgs maps[kMostJoined];
  Index count = join(call, maps), columns = 0;
  for (Index i = 0; i < count; ++i) columns += maps[i].window;
  Index width = count ? columns_per_task(columns, 1, maps[0].rows, threads) : 0;
  for (Index i = 0, column = task * width; i < count; column -= maps[i++].window) {
    if (column < maps[i].window)
      return codes_of_rows(maps[i].weight, maps[i].first_row + column, width);
  }
  return {};
}

}  // namespace qmoe
