cuda_option = get_option('cuda')
# The user's choice comes first: a Toolkit of CUDA 12 serves older drivers than NVIDIA's packages do.
nvcc = find_program('nvcc', version: '>=12.1', required: cuda_option.disabled() ? cuda_option : false)
if not nvcc.found()
  nvcc = find_program(packaged_nvcc + '/usr/local/cuda/bin/nvcc', required: cuda_option)
endif

# The host code takes the driver's types from the cuda.h beside nvcc, and links nothing of CUDA's.
cuda_header_args = []
cuda_architectures = []
have_cuda = nvcc.found()
if have_cuda
  fs = import('fs')
  toolkit = fs.parent(fs.parent(nvcc.full_path()))
  foreach folder : ['include', 'targets' / host_machine.cpu_family() + '-linux' / 'include']
    if toolkit != '/usr' and cuda_header_args == [] and fs.exists(toolkit / folder / 'cuda.h')
      cuda_header_args = ['-isystem', toolkit / folder]
    endif
  endforeach
  have_cuda = cc.has_header('cuda.h', args: cuda_header_args, required: cuda_option)
endif

if have_cuda
  version = cc.get_define('CUDA_VERSION', prefix: '#include <cuda.h>', args: cuda_header_args)
  have_cuda = cuda_option.require(
    version.to_int() >= 12010,
    error_message: 'the kernels need CUDA Toolkit 12.1 or later',
  ).allowed()
endif

if have_cuda
  known = run_command(nvcc, '--list-gpu-code', check: true).stdout().split()
  # 8.7 and 11.0 are Jetsons, whose processors are Arm's.
  usual = ['75', '80', '90', '100', '120']
  if host_machine.cpu_family() == 'aarch64'
    usual = ['75', '80', '87', '90', '100', '110', '120']
  endif
  foreach architecture : get_option('gpu_architectures') == [] ? usual : get_option('gpu_architectures')
    if 'sm_' + architecture in known
      cuda_architectures += architecture
    else
      warning('This nvcc does not know sm_' + architecture + ', which is left out')
    endif
  endforeach
  have_cuda = cuda_option.require(
    cuda_architectures != [],
    error_message: 'nvcc knows none of gpu_architectures',
  ).allowed()
endif

backend_summary += {'CUDA': have_cuda ? [true, 'sm_' + ' sm_'.join(cuda_architectures)] : false}
if not have_cuda
  subdir_done()
endif

nvcc_common_args = ['-fatbin', '-std=c++17', '-fmad=false', '-Xfatbin=-compress-all']
# A third smaller. Before 13.0 it would change the format to one that older drivers can't read.
if version.to_int() >= 13000
  nvcc_common_args += '--compress-mode=size'
endif
if get_option('werror')
  nvcc_common_args += '-Werror=all-warnings'
endif

# The source differs only at 8.0 and 9.0, so later architectures share one run of the front end,
# which takes twice as long as each one's code. 8.0 only adds a few instructions for bf16 and NaN, so
# modules that mostly see f32, or are seldom used, do without them there.
nvcc_args = {}
foreach kind, forms : {'full': [80, 90], 'lean': [90]}
  codes = {}
  front_end = ''
  foreach architecture : cuda_architectures
    foreach form : forms
      if front_end == '' or (front_end.to_int() < form and architecture.to_int() >= form)
        front_end = architecture
      endif
    endforeach
    codes += {front_end: codes.get(front_end, []) + ['sm_' + architecture]}
  endforeach
  # Later GPUs get only the general kernels, as PTX, and compile the built-in ones at run time.
  with_ptx = codes + {front_end: codes[front_end] + ['compute_' + front_end]}
  foreach suffix, targets : {'': with_ptx, '_layers': codes}
    arguments = nvcc_common_args
    foreach virtual, real : targets
      arguments += '-gencode=arch=compute_@0@,code=[@1@]'.format(virtual, ','.join(real))
    endforeach
    nvcc_args += {kind + suffix: arguments}
  endforeach
endforeach

# Pipes run only on 9.0, so other GPUs never load their module.
pipe_architecture = '90' in cuda_architectures ? '90' : cuda_architectures[-1]
nvcc_args += {'pipes': nvcc_common_args + '-gencode=arch=compute_@0@,code=sm_@0@'.format(pipe_architecture)}

# Each module's source, its flags, and the files that it includes.
cuda_modules = {}
forward_files = [gpu_kernel_files, 'cluster.cuh', 'forward.cuh']
backward_files = [gpu_backward_files, 'cluster.cuh', 'cluster_sums.cuh', 'backward.cuh']
foreach vector : ['8', '1', '4']
  kind = vector == '8' ? 'full' : 'lean'
  general = [nvcc_args[kind], '-DNF_VEC=' + vector]
  layers = [nvcc_args[kind + '_layers'], '-DNF_VEC=' + vector, '-DNF_LAYERS']
  cuda_modules += {
    vector: ['kernels.cu', general, forward_files],
    'layers_' + vector: ['kernels.cu', layers, forward_files],
    'back_' + vector: ['backward.cu', general, backward_files],
  }
  if vector != '1'
    cuda_modules += {'back_layers_' + vector: ['backward.cu', layers, backward_files]}
  endif
endforeach
cuda_modules += {
  'products': ['products.cu', nvcc_args['full'], gpu_product_files],
  'pipes': ['pipes.cu', nvcc_args['pipes'], [gpu_kernel_files, '../gpu/forward/pipe.h', 'grid.cuh', 'pipes.cuh']],
}
foreach name, module : cuda_modules
  fatbin = custom_target(
    input: module[0],
    output: 'kernels_@0@.fatbin'.format(name),
    command: [nvcc, module[1], '-I@CURRENT_SOURCE_DIR@/..', '@INPUT@', '-o', '@OUTPUT@'],
    depend_files: [gpu_interface_files, gpu_list_files, 'key.cuh', 'target.cuh', gpu_ptx_file, module[2]],
  )
  library_sources += custom_target(
    input: fatbin,
    output: 'kernels_@0@.c'.format(name),
    command: [embed, '@OUTPUT@', 'nf_cuda_fatbin_' + name, '@INPUT@'],
  )
endforeach

subdir('products')

library_sources += custom_target(
  output: 'headers.c',
  depfile: 'headers.d',
  command: [find_program('embed_headers.py'), '@OUTPUT@', '@DEPFILE@'],
)
library_sources += files('compile_queue.c', 'compiler.c', 'nvrtc.c')

library_sources += gpu_sources + files('backend.c', 'driver.c', 'kernels.c', 'keyed.c', 'queue.c', 'recording.c', 'scope.c')
library_args += ['-DNF_HAVE_CUDA'] + cuda_header_args
library_deps += dl_dep
