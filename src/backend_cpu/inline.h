/* How the kernels ask for one specialized copy of a loop. */
#ifndef NF_CPU_INLINE_H
#define NF_CPU_INLINE_H

/* Constant arguments of such a function select its code, and its vectors stay in registers. */
#ifndef __NO_INLINE__
#define NF_INLINE static inline __attribute__((always_inline))
#else
#define NF_INLINE static inline
#endif

/* For loops whose count is a constant once their function is inlined. */
#if defined(__NO_INLINE__)
#define NF_UNROLLED
#elif defined(__clang__)
#define NF_UNROLLED _Pragma("clang loop unroll(full)")
#else
#define NF_UNROLLED _Pragma("GCC unroll 16")
#endif

/* For loops that must stay loops. */
#define NF_ROLLED _Pragma("GCC unroll 1")

#endif
