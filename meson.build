project(
  'normfuse',
  'c',
  version: '0.2.0',
  license: 'MIT',
  meson_version: '>=1.0.0',
  default_options: ['c_std=c11', 'buildtype=release', 'warning_level=2'],
)

cc = meson.get_compiler('c')

add_project_arguments(
  '-D_GNU_SOURCE',
  # The same bits on every path need every fused multiply-add to be written out.
  cc.get_supported_arguments(
    '-ffp-contract=off',
    '-fno-math-errno',
    '-Wshadow',
    '-Wmissing-prototypes',
    '-Wvla',
  ),
  language: 'c',
)

# GCC for Windows may spill AVX registers with aligned moves to a stack that it has not aligned.
if host_machine.system() == 'windows' and host_machine.cpu_family() == 'x86_64' and cc.get_id() == 'gcc'
  add_project_arguments('-Wa,-muse-unaligned-vector-move', language: 'c')
endif

public_include = include_directories('include')
private_include = include_directories('include', 'src')
m_dep = cc.find_library('m', required: false)

packaged_nvcc = []
if get_option('python')
  subdir('python/toolchain')
endif

subdir('src')
summary(backend_summary, section: 'Back ends', bool_yn: true, list_sep: ', ')

if get_option('python')
  subdir('python')
  subdir('tests/reference')
  subdir('cli')
  subdir_done()
endif
subdir('packaging')

# A project that embeds this one wants the library alone.
if meson.is_subproject()
  subdir_done()
endif
subdir('tests/reference')
subdir('cli')
subdir('examples')
subdir('tests')
