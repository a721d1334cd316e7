# What the package's build must know before it compiles the library.
python = import('python').find_installation(pure: false)

if '@0@'.format(python.get_variable('Py_GIL_DISABLED', 0)) == '1'
  error(
    'normfuse does not support free-threaded Python: its extension uses the stable ABI, which that',
    'Python lacks, and relies on the GIL to guard its contexts. Use a Python with the GIL.',
  )
endif

# pyproject.toml requires NVIDIA's compiler packages wherever they exist.
located = run_command(
  python,
  '-c',
  'from importlib.metadata import distribution as d; print(d("nvidia-cuda-nvcc").locate_file("nvidia/cu13/bin/nvcc"))',
  check: false,
)
if located.returncode() == 0
  packaged_nvcc += located.stdout().strip()
endif
