# What `meson install` adds to the libraries: the headers, and files for pkg-config and CMake.
install_subdir('../include/normfuse', install_dir: get_option('includedir'))

import('pkgconfig').generate(
  libnormfuse,
  description: 'Fused normalization and activation operators on CUDA, OpenCL and the CPU',
)

# Meson's own cmake module would make CMake a requirement of the build.
fs = import('fs')
cmake_folder = get_option('libdir') / 'cmake' / 'normfuse'

# Relative to the package file where possible, so that an installation can be moved.
include_folder = get_option('prefix') / get_option('includedir')
if not fs.is_absolute(get_option('libdir')) and not fs.is_absolute(get_option('includedir'))
  include_folder = '${CMAKE_CURRENT_LIST_DIR}'
  foreach level : cmake_folder.split('/')
    include_folder += '/..'
  endforeach
  include_folder += '/' + get_option('includedir')
endif

shared_file = fs.name(libnormfuse.get_shared_lib().full_path())
if host_machine.system() == 'windows'
  shared_file = 'libnormfuse.dll.a'
endif
static_needs = ['-pthread', '${CMAKE_DL_LIBS}']
static_needs += m_dep.found() ? ['m'] : []
static_needs += openmp_dep.found() ? ['-fopenmp'] : []

foreach name : ['normfuse-config.cmake', 'normfuse-config-version.cmake']
  configure_file(
    input: name + '.in',
    output: name,
    format: 'cmake@',
    configuration: {
      'VERSION': meson.project_version(),
      'POINTER_BYTES': cc.sizeof('void *'),
      'INCLUDE_FOLDER': include_folder,
      'SHARED_FILE': shared_file,
      'STATIC_NEEDS': ';'.join(static_needs),
    },
    install_dir: cmake_folder,
  )
endforeach
