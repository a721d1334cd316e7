# The compiler flags of each instruction set. simd/NAME.h holds its primitives.
known_isas = {'portable': []}
if host_machine.cpu_family() == 'x86_64'
  avx2_args = ['-mavx2', '-mfma', '-mf16c']
  known_isas += {
    'avx2': avx2_args,
    'avx512': avx2_args + ['-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl'],
  }
elif host_machine.cpu_family() == 'aarch64' and host_machine.endian() == 'little'
  known_isas += {'neon': []}
endif

cpu_isas = {}
foreach isa, isa_args : known_isas
  if isa in get_option('cpu_isas')
    cpu_isas += {isa: isa_args}
    library_args += '-DNF_HAVE_' + isa.to_upper()
  endif
endforeach
assert(cpu_isas != {}, 'cpu_isas needs one of ' + ', '.join(known_isas.keys()))

cpu_kernel_sources = files(
  'backward/execute.c',
  'backward/layers.c',
  'backward/sums.c',
  'kernels/codes.c',
  'kernels/execute.c',
  'kernels/generate.c',
  'kernels/move.c',
  'kernels/statistics.c',
  'kernels/sweep.c',
  'kernels/sweep_across.c',
  'kernels/table.c',
  'kernels/turn.c',
  'products/few_rows.c',
  'products/multiply.c',
  'products/pack.c',
  'windows/kernels.c',
)

cpu_kernel_args = cc.get_supported_arguments(
  # Or loops with a condition stay scalar. It changes no result.
  '-fno-trapping-math',
  # Clang reports as not unrolled a loop that it has already removed.
  '-Wno-pass-failed',
)
# Sanitizers take minutes over the specialized loops, and find no more in them than in their source.
if get_option('b_sanitize') != 'none'
  cpu_kernel_args += '-fno-inline'
endif

# For x86, GCC leaves each vector's polynomial in one piece, and the processor's queues fill with
# steps that wait for one another. These interleave them, but are too slow to use on every file.
cpu_interleave_args = cc.get_id() == 'gcc' ? ['-fschedule-insns', '-fsched-pressure'] : []

foreach isa, isa_args : cpu_isas
  cpu_args = cpu_kernel_args + isa_args + [
    '-DNF_ISA=' + isa,
    '-DNF_ISA_HEADER="backend_cpu/simd/@0@.h"'.format(isa),
  ]
  cpu_settings = {
    'include_directories': private_include,
    'gnu_symbol_visibility': 'hidden',
    'pic': true,
  }
  library_parts += [
    static_library('cpu_' + isa, cpu_kernel_sources, c_args: cpu_args, kwargs: cpu_settings),
    static_library(
      'cpu_interleaved_' + isa,
      'kernels/forms.c',
      'kernels/sweep_exp.c',
      c_args: cpu_args + (isa.startswith('avx') ? cpu_interleave_args : []),
      kwargs: cpu_settings,
    ),
  ]
endforeach

library_sources += files(
  'backend.c',
  'backward/builder.c',
  'backward/groups.c',
  'backward/hints.c',
  'backward/partials.c',
  'backward/plan.c',
  'backward/programs.c',
  'backward/rounds.c',
  'backward/run.c',
  'backward/statistics.c',
  'backward/steps.c',
  'backward/tiles.c',
  'forward/bands.c',
  'chain.c',
  'crowding.c',
  'host.c',
  'isa.c',
  'forward/plan.c',
  'forward/pointwise.c',
  'products/blas.c',
  'products/convolution.c',
  'products/convolution_plan.c',
  'products/job.c',
  'products/linear.c',
  'forward/programs.c',
  'forward/records.c',
  'forward/prefetch.c',
  'forward/running_sums.c',
  'forward/slabs.c',
  'forward/slots.c',
  'rotation.c',
  'simplify.c',
  'slabs.c',
  'spans.c',
  'threads.c',
  'transpose.c',
  'forward/units.c',
  'windows/plan.c',
  'windows/run.c',
)
library_args += '-DNF_HAVE_CPU'

openmp_dep = dependency('openmp', required: get_option('openmp'))
library_deps += [openmp_dep, cc.find_library('dl', required: false)]

backend_summary += {'CPU': cpu_isas.keys(), 'OpenMP': openmp_dep.found()}
