# A project of its own, which scripts/test-packaging copies out of the checkout.
project('program', 'c')

executable('program', 'program.c', dependencies: dependency('normfuse', version: '>=0.1'))
