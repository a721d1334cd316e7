/* A key's *traits* are coarse facts about its launch's shape. With them a kernel leaves out index
 * arithmetic and guards, which would be a third of its instructions. They change no result, and the
 * kernel of a key without traits serves every launch of that key. Host code, CUDA and OpenCL C all
 * include this. */
#ifndef NF_GPU_TRAITS_H
#define NF_GPU_TRAITS_H

/* A kernel with traits is compiled on its own, with this set. */
#ifndef NF_TRAITS
#define NF_TRAITS 0
#endif

/* Every thread starts at position 0 of this axis. */
#define NF_TRAIT_UNIT(axis) (1 << (axis))
#define NF_UNIT_AXES(traits) ((traits)&31)

/* Tiles have from `least` to `least + spread` vectors, where the spread is 0, 1 or 3, and only
 * threads past the last group have none. In columns it says only that most tiles are whole. */
#define NF_TRAIT_DEPTH(least, spread) ((least) << 5 | (spread) << 10)
#define NF_LEAST_DEPTH(traits) ((traits) >> 5 & 31)
#define NF_DEPTH_SPREAD(traits) ((traits) >> 10 & 3)

/* Backward: each place in a thread's ring (device/backward/ring.h) has room for tiles of this many
 * bytes, a multiple of 32. */
#define NF_TRAIT_RING(bytes) ((bytes) / 32 << 12)
#define NF_RING_TILE_BYTES(traits) (((traits) >> 12 & 7) * 32)

/* Backward: records and sums are aligned to their size. */
#define NF_TRAIT_ALIGNED_RECORDS (1 << 15)

/* Backward: tiles have at most half the usual vectors, as the launch's `depth` says too. */
#define NF_TRAIT_HALF_TILES (1 << 16)

/* Its teams are interleaved (device/memory.h). */
#define NF_TRAIT_INTERLEAVED (1 << 17)

/* Backward: warps gather the single values that they write (device/backward/staging.h). */
#define NF_TRAIT_STAGED (1 << 18)

/* Along each axis that is pooled, windows have this size, stride and padding, and no dilation.
 * Without padding, all of them are whole. */
#define NF_TRAIT_WINDOWS(size, stride, padding)                                                    \
    ((size) << 19 | ((stride)-1) << 22 | (padding) << 25)
#define NF_WINDOW_SIZE(traits) ((traits) >> 19 & 7)
#define NF_WINDOW_STRIDE(traits) (((traits) >> 22 & 7) + 1)
#define NF_WINDOW_PADDING(traits) ((traits) >> 25 & 3)

/* A pooling's gradient: each window has two positions along W, which are one aligned piece of y. */
#define NF_TRAIT_PAIRS (1 << 27)

/* Backward: each team is a cluster of blocks. */
#define NF_TRAIT_CLUSTERED (1 << 28)

#endif
