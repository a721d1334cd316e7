/* For NVRTC, which has no C library. C++ has bool built in. */
