find_library(BLIS_LIBRARY blis REQUIRED)
find_path(BLIS_INCLUDE_DIR blis.h PATH_SUFFIXES blis REQUIRED)
find_library(UNISTRING_LIBRARY unistring REQUIRED)
find_package(FastFloat REQUIRED)

troupe_library(device
  SOURCES device/device.c device/gpu.c device/cpu/attention.c device/cpu/blas.c device/cpu/cpu.c
          device/cpu/kernels.c device/cpu/layers.c device/cpu/loss.c device/cpu/sequence.c device/cpu/thread_pool.c
          device/cpu/workspace.c
  USES base ${BLIS_LIBRARY} ${CMAKE_DL_LIBS})
target_include_directories(device SYSTEM PRIVATE ${BLIS_INCLUDE_DIR})

# The vector kernels, once for each instruction set. kernels.c chooses among them at run time.
function(add_kernel_set name)
  add_library(kernels_${name} OBJECT device/cpu/rows.c device/cpu/vector.c)
  target_link_libraries(kernels_${name} PRIVATE base)
  target_compile_definitions(kernels_${name} PRIVATE SET=${name})
  target_compile_options(kernels_${name} PRIVATE -fopenmp-simd -fno-math-errno -fno-trapping-math ${ARGN})
  if(NOT name STREQUAL portable)
    target_sources(kernels_${name} PRIVATE device/cpu/thin.c)
    target_compile_definitions(kernels_${name} PRIVATE HAS_THIN_MATMUL)
  endif()
  target_sources(device PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

set_source_files_properties(device/cpu/vector.c PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
set_source_files_properties(device/cpu/rows.c device/cpu/thin.c PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
add_kernel_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernel_set(avx2 -mavx2 -mfma -mprfchw)
  add_kernel_set(avx512 -mavx512f -mavx512vl -mfma -mprfchw -mprefer-vector-width=512)
endif()

if(TROUPE_HAS_CUDA)
  add_subdirectory(device/cuda)
endif()

troupe_library(collective
  SOURCES collective/backend.c collective/bounce_buffer.c collective/collective.c collective/hierarchy.c
          collective/operation_queue.c collective/p2p_batch.c collective/process_group.c
          collective/common/signature.c collective/common/sum.c collective/gloo/gloo.c collective/gloo/handshake.c
          collective/gloo/mesh.c collective/shm/control_block.c collective/shm/segment.c collective/shm/shm.c
  USES device PkgConfig::crypto)

troupe_library(data
  SOURCES data/format/array.c data/array_source.c data/assignment.c data/batching.c
          data/format/contents.c data/dataset.c data/format/element.c data/format/gzip.c data/format/header.c
          data/format/magic.c data/format/npz.c data/mapped_files.c data/table_source.c data/token_source.c
          data/table/advice.c data/table/convert.c data/table/csv.c data/table/decimal.cc data/table/infer.c data/table/layout.c
          data/table/names.c data/table/notation.c data/table/numeric_header.c data/table/rows.c
          data/table/schema.c data/table/schema_json.c data/table/stats.c data/table/table.c data/table/value.c data/table/vocabulary.c
          checkpoint/model_folder.c checkpoint/safetensors.c
  USES job FastFloat::fast_float Iconv::Iconv ${UNISTRING_LIBRARY} PkgConfig::unpacking PkgConfig::jansson PkgConfig::xxhash)

troupe_library(actor
  SOURCES actor/activity.c actor/actor.c actor/call_queue.c actor/callers.c actor/methods.c actor/reports.c
  USES client loader stack_trace)
troupe_library(node
  SOURCES node/agent.c node/base_python.c node/checkout.c node/child.c node/environment.c node/folder_index.c
          node/helper_thread.c node/housekeeping.c node/installation.c node/installer.c node/isolation.c
          node/memory_monitor.c node/open_files.c node/output_pipe.c node/pending_list.c node/work_folder.c
          node/worker_handle.c node/working_dir.c node/writeback.c
  USES client device)

# A node runs this with the Python of a job that has requirements.
file(GLOB installer_files CONFIGURE_DEPENDS node/installer/*.py)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/lib/troupe/installer)
foreach(file ${installer_files})
  configure_file(${file} ${PROJECT_BINARY_DIR}/lib/troupe/installer/ COPYONLY)
endforeach()
install(FILES ${installer_files} DESTINATION lib/troupe/installer)

troupe_library(checkpoint
  SOURCES checkpoint/checkpoint.c checkpoint/saved_weights.c checkpoint/shard_image.c
          checkpoint/state_files.c checkpoint/writer.c
  USES actor collective data)
troupe_library(optim SOURCES optim/loss_scale.c optim/optimizer.c optim/schedule.c USES device proto)
troupe_library(telemetry SOURCES telemetry/profile.c telemetry/trace.c USES actor collective)
troupe_library(zero
  SOURCES zero/exchange.c zero/gathered_blocks.c zero/gradients.c zero/layout.c zero/partition.c
          zero/remote_reads.c zero/shard_store.c
  USES collective data)

troupe_library(elastic
  SOURCES elastic/block.c elastic/engine.c elastic/fingerprint.c elastic/interim.c elastic/peers.c
          elastic/recovery.c elastic/recovery_plan.c elastic/regroup.c
          elastic/rendezvous.c elastic/replica.c elastic/reshard.c elastic/restore.c elastic/run_state.c
          elastic/snapshot.c elastic/vote.c elastic/watchdog.c
  USES checkpoint telemetry zero)

troupe_library(job_plugin SOURCES plugin/job_plugin.c USES job loader)
troupe_library(model
  SOURCES model/arguments.c model/inference.c model/kernels.c model/layers.c model/model.c model/model_config.c
          model/pass.c model/pretrained.c model/weights.c model/weights_upload.c model/workload.c
  USES checkpoint job_plugin optim zero)
troupe_library(callbacks
  SOURCES callbacks/callbacks.c callbacks/catch_up.c callbacks/gradient_norms.c callbacks/hook_call.c
          callbacks/requests.c callbacks/stage.c callbacks/sync.c callbacks/trainer_api.c
          callbacks/trainer_api_collectives.c callbacks/trainer_api_files.c callbacks/trainer_api_requests.c
          callbacks/trainer_api_tensors.c callbacks/weight_changes.c
  USES elastic model)
troupe_library(loop
  SOURCES loop/compute.c loop/executor.c loop/fit.c loop/job_fingerprint.c loop/loop_state.c loop/operation.c
          loop/parameters.c loop/stages.c loop/step.c loop/step_vote.c loop/validate.c
  USES callbacks)

troupe_library(program
  SOURCES program/boundary.c program/client.c program/files.c program/operations.c program/program.c
  USES elastic)

# The extension modules. The package loads them from here, so one build serves every Python.
find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
function(python_module name)
  cmake_parse_arguments(PARSE_ARGV 1 module "" "" "SOURCES;USES")
  add_library(python_${name} MODULE ${module_SOURCES})
  target_link_libraries(python_${name} PRIVATE ${module_USES} Python3::Module)
  set_target_properties(python_${name} PROPERTIES
    PREFIX "" OUTPUT_NAME _${name}.abi3 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/troupe)
endfunction()

python_module(engine
  SOURCES python/binding_callbacks.c python/binding_lifecycle.c python/binding_module.c python/binding_operations.c
          python/binding_state.c python/binding_trainer.c python/binding_transfers.c
  USES job_plugin program)
python_module(remote
  SOURCES python/remote/lifecycle.c python/remote/mapping.c python/remote/messages.c python/remote/module.c
          python/remote/pages.c python/remote/requests.c
  USES actor)
