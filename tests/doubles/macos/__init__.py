"""Builds the native libraries for arm64 macOS on Linux, and reads what came out.

wheels           the pinned wheels that hold torch, the C and C++ headers and metal-cpp
cross_build      the package's own build, with a macOS torch's cpp_extension and a cross compiler
stand_in/        as much of `torch` as that cpp_extension needs
frameworks/      our declarations of the few Foundation and Metal names that are used
mach_o           the imports, selectors and instructions of a library
metal_api        those declarations, compared with metal-cpp's
"""
