reference_dep = declare_dependency(
  include_directories: [private_include, '..'],
  dependencies: m_dep,
  link_with: static_library(
    'reference',
    'array.c',
    'compare.c',
    'dtype.c',
    'groups.c',
    'groups_backward.c',
    'pointwise.c',
    'pointwise_backward.c',
    'products.c',
    'step.c',
    'unary.c',
    include_directories: [private_include, '..'],
  ),
)
