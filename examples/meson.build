# Each example, and what it needs beyond the library.
examples = {
  'readme': [],
  'llama_block': [],
  'diffusion_resblock': [],
  'dit_adaln': [],
  'image_norms': [],
  'pooled_convolution': [],
  'linear_blocks': [],
}

# The static runtime lets the program start, and skip, on a machine without a driver.
example_nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: false)
if example_nvcc.found() and not get_option('cuda').disabled() and not meson.is_cross_build()
  toolkit = import('fs').parent(import('fs').parent(example_nvcc.full_path()))
  cudart = cc.find_library(
    'cudart_static',
    dirs: [toolkit / 'lib64', toolkit / 'lib'],
    required: false,
  )
  toolkit_include = ['-idirafter', toolkit / 'include']
  if cudart.found() and cc.has_header('cuda_runtime_api.h', args: toolkit_include)
    examples += {
      'cuda_stream': declare_dependency(
        compile_args: toolkit_include,
        dependencies: [
          cudart,
          dependency('threads'),
          cc.find_library('dl', required: false),
          cc.find_library('rt', required: false),
        ],
      ),
    }
  endif
endif

if not get_option('opencl').disabled() and cc.has_header('CL/cl.h')
  opencl_loader = cc.find_library('OpenCL', required: false)
  # The headers and the loader often come without the unversioned link.
  versioned_loader = '-l:libOpenCL.so.1'
  if opencl_loader.found()
    examples += {'opencl_queue': opencl_loader}
  elif cc.has_link_argument(versioned_loader)
    examples += {'opencl_queue': declare_dependency(link_args: versioned_loader)}
  endif
endif

foreach name, needs : examples
  example = executable(name, name + '.c', dependencies: [normfuse_dep, m_dep, needs])
  test(name, example, suite: 'examples', timeout: 120)
endforeach
