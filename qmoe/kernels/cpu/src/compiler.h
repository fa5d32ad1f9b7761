// What compilers spell differently.
#pragma once

#include <cstdint>

#if defined(__GNUC__) || defined(__clang__)
#define QMOE_INLINE inline __attribute__((always_inline))
#define QMOE_INLINE_LAMBDA __attribute__((always_inline))
#define QMOE_NOINLINE __attribute__((noinline))
#define QMOE_UNROLL _Pragma("GCC unroll 16")
#define QMOE_UNROLL_TWICE _Pragma("GCC unroll 2")
#define QMOE_ROLLED _Pragma("GCC unroll 1")
// Hides where a value in a register came from. The second also holds its place among its like.
#define QMOE_OPAQUE(kind, value) __asm__("" : "+" kind(value))
#define QMOE_PINNED(kind, value) __asm__ volatile("" : "+" kind(value))
#define QMOE_PREFETCH(address) __builtin_prefetch(address)
#ifdef __aarch64__
#define QMOE_PAUSE() __asm__ volatile("yield")
#else
#define QMOE_PAUSE() __builtin_ia32_pause()
#endif

#else  // MSVC
#include <intrin.h>
#define QMOE_INLINE __forceinline
#define QMOE_INLINE_LAMBDA
#define QMOE_NOINLINE __declspec(noinline)
#define QMOE_UNROLL
#define QMOE_UNROLL_TWICE
#define QMOE_ROLLED
#define QMOE_OPAQUE(kind, value)
#define QMOE_PINNED(kind, value)
#ifdef _M_ARM64
#define QMOE_PREFETCH(address) __prefetch(address)
#define QMOE_PAUSE() __yield()
#else
#define QMOE_PREFETCH(address) _mm_prefetch(address, _MM_HINT_T0)
#define QMOE_PAUSE() _mm_pause()
#endif
#endif
