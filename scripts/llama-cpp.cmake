# Builds only the libraries that llama-cpp-python loads for text. The rest is half of the work.
set(LLAMA_BUILD_COMMON OFF)
set(LLAVA_BUILD OFF)
