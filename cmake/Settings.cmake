# Compiler settings and the include tree.

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  set(CMAKE_CXX_FLAGS_RELEASE "-O2 -g1 -DNDEBUG")
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
  find_program(GDRPC_CCACHE ccache)
  if(GDRPC_CCACHE)
    set(CMAKE_CXX_COMPILER_LAUNCHER ${GDRPC_CCACHE})
  endif()
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-fno-semantic-interposition>)
if(GDRPC_WERROR)
  add_compile_options(-Werror)
endif()
if(GDRPC_SANITIZE)
  add_compile_options(-fsanitize=${GDRPC_SANITIZE} -fno-omit-frame-pointer -UNDEBUG)
  add_link_options(-fsanitize=${GDRPC_SANITIZE})
endif()

# Headers are included as <gdrpc/butil/iobuf.h>, so each source folder is linked under
# include/gdrpc/ in the build tree.
set(GDRPC_INCLUDE_DIR ${PROJECT_BINARY_DIR}/include)
set(GDRPC_GENERATED_DIR ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${GDRPC_INCLUDE_DIR}/gdrpc ${GDRPC_GENERATED_DIR})
foreach(folder butil gpu rdma proto rpc example test gdrpc.h)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${GDRPC_INCLUDE_DIR}/gdrpc/${folder} SYMBOLIC)
endforeach()
