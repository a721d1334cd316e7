# Each example, and what it needs beyond the library.
examples = {
  'readme': [],
  'llama_block': [],
  'diffusion_resblock': [],
  'dit_adaln': [],
  'image_norms': [],
  'pooled_convolution': [],
  'linear_blocks': [],
  'backward': [],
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

# A library with sanitizers can't be loaded into a plain interpreter.
if not meson.is_cross_build() and get_option('b_sanitize') == 'none'
  test(
    'foreign_call',
    find_program('python3'),
    args: [files('foreign_call.py'), libnormfuse.get_shared_lib()],
    suite: 'examples',
    timeout: 120,
  )
endif

mpiexec = find_program('mpiexec', required: false)
if mpiexec.found() and not meson.is_cross_build()
  mpi = dependency('mpi', language: 'c', required: false, include_type: 'system')
  if mpi.found()
    example = executable('mpi_batch_norm', 'mpi_batch_norm.c', dependencies: [normfuse_dep, m_dep, mpi])
    mpi_environment = {
      # Open MPI: as any user, with more processes than cores, and on the loopback interface alone.
      'OMPI_ALLOW_RUN_AS_ROOT': '1',
      'OMPI_ALLOW_RUN_AS_ROOT_CONFIRM': '1',
      'OMPI_MCA_rmaps_base_oversubscribe': '1',
      'PRTE_MCA_rmaps_default_mapping_policy': ':oversubscribe',
      'OMPI_MCA_pml': 'ob1',
      'OMPI_MCA_btl': 'self,tcp',
      'OMPI_MCA_btl_tcp_if_include': '127.0.0.1/8',
      'OMPI_MCA_oob_tcp_if_include': '127.0.0.1/8',
      # It leaks from plug-ins that are unloaded by then, which no suppression can name.
      'ASAN_OPTIONS': 'detect_leaks=0',
    }
    foreach processes : ['2', '3']
      test(
        'mpi_batch_norm-' + processes,
        mpiexec,
        args: ['-n', processes, example],
        env: mpi_environment,
        suite: 'examples',
        timeout: 120,
      )
    endforeach
  endif
endif

subdir('llama')
