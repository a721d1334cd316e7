/* How the kernels ask for one specialized copy of a loop. */
#ifndef NF_CPU_INLINE_H
#define NF_CPU_INLINE_H

/* Sanitizers take minutes over the copies, which check nothing that the one function doesn't. */
#if defined(__OPTIMIZE__) && !defined(NF_SANITIZED)
#define NF_SPECIALIZES
#endif

/* Constant arguments of such a function select its code, and its vectors stay in registers. */
#ifdef NF_SPECIALIZES
#define NF_INLINE static inline __attribute__((always_inline))
#else
#define NF_INLINE static inline
#endif

/* For loops whose count is a constant once their function is inlined. */
#if !defined(NF_SPECIALIZES)
#define NF_UNROLLED
#elif defined(__clang__)
#define NF_UNROLLED _Pragma("clang loop unroll(full)")
#else
#define NF_UNROLLED _Pragma("GCC unroll 16")
#endif

#endif
