/* Dropout's random bits: Philox-4x32-10, by Salmon, Moraes, Dror and Shaw (2011). Host code, CUDA
 * and OpenCL C all include it.
 *
 * The key is the seed, low word first. Position p has the counter p / 8, in the first two words,
 * and takes half p % 8 of the result's, low halves first. */
#ifndef NF_CORE_PHILOX_H
#define NF_CORE_PHILOX_H

#define NF_PHILOX_FACTOR_0 0xd2511f53U
#define NF_PHILOX_FACTOR_1 0xcd9e8d57U
#define NF_PHILOX_KEY_STEP_0 0x9e3779b9U
#define NF_PHILOX_KEY_STEP_1 0xbb67ae85U

enum { NF_PHILOX_ROUNDS = 10, NF_POSITIONS_PER_COUNTER = 8, NF_RANDOM_LEVELS = 1 << 16 };

/* The bits of 2^23, in whose low half 16 random bits make a float without a conversion. */
#define NF_RANDOM_BASE_BITS 0x4b000000U

#endif
