# Each folder adds its part to these.
library_sources = []
library_parts = []
library_args = ['-DNF_BUILDING_LIBRARY']
library_deps = [m_dep, dependency('threads')]
backend_summary = {}

subdir('core')
subdir('backend_cpu')
subdir('gpu')
subdir('backend_cuda')
subdir('backend_opencl')

# The core checks and plans. At -O3 it would be a third larger, and no faster.
library_parts += static_library(
  'core',
  core_sources,
  c_args: library_args,
  dependencies: library_deps,
  include_directories: private_include,
  gnu_symbol_visibility: 'hidden',
  override_options: get_option('optimization') == '3' ? ['optimization=2'] : [],
  pic: true,
)

version_script = meson.current_source_dir() / 'normfuse.map'

libnormfuse = both_libraries(
  'normfuse',
  library_sources,
  c_args: library_args,
  dependencies: library_deps,
  include_directories: private_include,
  link_whole: library_parts,
  link_args: cc.get_supported_link_arguments('-Wl,--version-script=' + version_script),
  link_depends: version_script,
  gnu_symbol_visibility: 'hidden',
  version: meson.project_version(),
  soversion: 0,
  install: true,
)

normfuse_dep = declare_dependency(
  include_directories: public_include,
  link_with: get_option('default_library') == 'static' ? libnormfuse.get_static_lib() : libnormfuse.get_shared_lib(),
)
meson.override_dependency('normfuse', normfuse_dep)

# For the command and for tests of internals.
normfuse_internal_dep = declare_dependency(
  include_directories: private_include,
  link_with: libnormfuse.get_static_lib(),
  dependencies: library_deps,
)
