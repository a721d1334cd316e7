/* For NVRTC, which has no C library. It has size_t built in. */
