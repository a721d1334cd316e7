# pip hides the build's output, so nobody would see that CUDA was left out.
if get_option('cuda').auto() and not have_cuda and host_machine.system() == 'linux' and host_machine.cpu_family() in ['x86_64', 'aarch64']
  error(
    'The CUDA back end needs nvcc 12.1 or later, or the build requirements in pyproject.toml.',
    'To do without it, give pip -Csetup-args=-Dcuda=disabled.',
  )
endif

# The library is linked in and not exported, so it can't clash with another copy in the process.
python.extension_module(
  '_native',
  'extension/arrays.c',
  'extension/backward.c',
  'extension/call.c',
  'extension/guards.c',
  'extension/module.c',
  'extension/prepared.c',
  'extension/staging.c',
  'extension/steps.c',
  'extension/streams.c',
  'extension/torch.c',
  include_directories: [public_include, include_directories('../src')],
  link_with: libnormfuse.get_static_lib(),
  link_args: cc.get_supported_link_arguments('-Wl,--exclude-libs,ALL'),
  dependencies: library_deps,
  limited_api: '3.11',
  subdir: 'normfuse',
  install: true,
  install_tag: 'python-runtime',
)

install_subdir(
  'normfuse',
  install_dir: python.get_install_dir(),
  install_tag: 'python-runtime',
  exclude_directories: ['__pycache__', 'torch/__pycache__', 'torch/_lowering/__pycache__'],
)
