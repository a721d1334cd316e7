# The linker's --wrap stands between the library and the machine.
wrapped = [
  'calloc', 'dlopen', 'dlsym', 'fopen64', 'free', 'malloc', 'posix_memalign', 'realloc',
  'sched_getaffinity',
]
wrap_args = []
foreach function : wrapped
  wrap_args += '-Wl,--wrap=' + function
endforeach
if host_machine.system() != 'linux' or meson.is_cross_build()
  subdir_done()
endif

zstd_dep = dependency('libzstd', required: false)
fakes = {}
if have_cuda and zstd_dep.found()
  fakes += {'CUDA': ['cuda', '1', ['fakes/cuda_devices.c', 'fakes/cuda_streams.c', 'fakes/cuda_kernels.c', 'fakes/fatbin.c']]}
  fakes += {'NVRTC': ['nvrtc', '12', ['fakes/nvrtc.c']]}
  if cc.has_header('cublasLt.h', args: cuda_header_args)
    fakes += {'CUBLASLT': ['cublasLt', '12', ['fakes/cublaslt.c']]}
  endif
endif
if have_opencl
  fakes += {'OPENCL': ['OpenCL', '1', ['fakes/opencl_devices.c', 'fakes/opencl_kernels.c']]}
endif

machine_includes = [private_include, include_directories('..')]
machine_args = library_args + ['-DBUILT_ARCHITECTURES=' + ','.join(have_cuda ? cuda_architectures : ['0'])]
fake_libraries = []
foreach name : ['CUDA', 'CUBLASLT', 'NVRTC', 'OPENCL']
  path = 'NULL'
  if name in fakes
    fake = shared_library(
      fakes[name][0],
      fakes[name][2],
      soversion: fakes[name][1],
      override_options: ['b_lundef=false'],
      c_args: library_args,
      link_with: name == 'CUBLASLT' ? fake_libraries[0] : [],
      include_directories: machine_includes,
      dependencies: [cmocka_dep, zstd_dep],
    )
    fake_libraries += fake
    path = '"@0@"'.format(fake.full_path())
  endif
  machine_args += '-DFAKE_@0@=@1@'.format(name, path)
endforeach

stub = have_cuda ? toolkit / 'lib64/stubs/libcuda.so' : ''
machine_args += '-DTOOLKIT_STUB=' + (have_cuda and fs.exists(stub) ? '"@0@"'.format(stub) : 'NULL')

machine_args += '-DSHARED_LIBRARY="@0@"'.format(libnormfuse.get_shared_lib().full_path())
loaded_libraries = fake_libraries + [libnormfuse.get_shared_lib()]

is_plain = get_option('b_sanitize') == 'none' and get_option('optimization') in ['2', '3']
machine_args += '-DIS_PLAIN_BUILD=@0@'.format(is_plain.to_int())

machines = executable(
  'machines-test',
  'cache.c',
  'calls.c',
  'compile_queue.c',
  'compiling.c',
  'devices.c',
  'discovery.c',
  'faults.c',
  'gpus.c',
  'limits.c',
  'machine.c',
  'main.c',
  'real_nvrtc.c',
  'replays.c',
  'sharing.c',
  'stack.c',
  'threads.c',
  'unusual.c',
  objects: suite.extract_objects(
    'forward/cases.c', 'harness/buffer.c', 'harness/defaults.c', 'harness/geometry.c',
    'harness/gradients.c', 'harness/suite.c', 'harness/system.c', 'harness/table.c',
    'harness/trial.c',
  ),
  c_args: machine_args,
  include_directories: machine_includes,
  link_args: wrap_args,
  export_dynamic: true,
  dependencies: [cmocka_dep, normfuse_internal_dep, reference_dep, dependency('dl')],
)

groups = [
  'discovery', 'devices', 'sharing', 'limits', 'faults', 'cache',
  'compile_queue', 'compiling', 'real_nvrtc', 'replays', 'stack', 'threads',
]
foreach group : groups
  test('machines-' + group, machines, args: group + '/', depends: loaded_libraries, timeout: 600)
endforeach
test('machines-quick', machines, args: ['^limits/', '^real_nvrtc/'], depends: loaded_libraries, suite: ['quick', 'brief'], timeout: 600)
