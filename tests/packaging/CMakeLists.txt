cmake_minimum_required(VERSION 3.13)
project(program C)

find_package(normfuse 0.999 QUIET)
if(normfuse_FOUND)
  message(FATAL_ERROR "normfuse ${normfuse_VERSION} passed for a later version")
endif()

find_package(normfuse 0.1 REQUIRED)
add_executable(program program.c)
target_link_libraries(program PRIVATE normfuse::normfuse)

add_executable(program-static program.c)
target_link_libraries(program-static PRIVATE normfuse::static)
