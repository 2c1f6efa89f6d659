/* cuDNN's backend API, as far as the real cudnn-frontend uses it for attention. Each graph has one engine. */
#include "tests/gpu/sim/descriptor.h"

#include <cstdlib>
#include <cstring>

using sim::descriptor;

struct cudnnContext {
    cudaStream_t stream;
};

namespace
{

/* For later versions the frontend describes attention as one operation, which is not simulated. */
constexpr long VERSION = 91900;
constexpr int64_t WORKSPACE_BYTES = 256;

descriptor &as_descriptor(cudnnBackendDescriptor_t handle)
{
    return *static_cast<descriptor *>(handle);
}

size_t size_of(cudnnBackendAttributeType_t type)
{
    if (type == CUDNN_TYPE_BOOLEAN || type == CUDNN_TYPE_CHAR)
        return 1;
    return type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_DOUBLE || type == CUDNN_TYPE_VOID_PTR ||
                   type == CUDNN_TYPE_HANDLE
               ? 8
               : 4;
}

std::shared_ptr<const descriptor> engine_config_for(const std::shared_ptr<const descriptor> &graph)
{
    descriptor engine = {CUDNN_BACKEND_ENGINE_DESCRIPTOR, {}},
               config = {CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, {}};
    engine.attributes[CUDNN_ATTR_ENGINE_OPERATION_GRAPH].parts = {graph};
    engine.attributes[CUDNN_ATTR_ENGINE_GLOBAL_INDEX].numbers = {0};
    if (sim::uses_atomics(*graph))
        engine.attributes[CUDNN_ATTR_ENGINE_NUMERICAL_NOTE].numbers = {CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC};
    config.attributes[CUDNN_ATTR_ENGINECFG_ENGINE].parts = {std::make_shared<descriptor>(engine)};
    config.attributes[CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED].numbers = {0};
    config.attributes[CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE].numbers = {WORKSPACE_BYTES};
    return std::make_shared<descriptor>(config);
}

} // namespace

size_t cudnnGetVersion()
{
    return static_cast<size_t>(sim::setting("SIM_CUDNN", VERSION));
}

const char *cudnnGetErrorString(cudnnStatus_t /*status*/)
{
    return "a simulated error";
}

void cudnnGetLastErrorString(char *message, size_t /*max_size*/)
{
    *message = '\0';
}

/* The frontend asks a CUDA runtime of its own about our streams, if it finds one with that function. */
cudnnStatus_t cudnnCreate(cudnnHandle_t *handle)
{
    setenv("CUDNN_FRONTEND_CUDART_LIB_NAME", CUDNN_LIBRARY, 1);
    *handle = new cudnnContext{};
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle)
{
    delete handle;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t streamId)
{
    handle->stream = streamId;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t *streamId)
{
    *streamId = handle->stream;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t descriptorType,
                                           cudnnBackendDescriptor_t *descriptor)
{
    *descriptor = new sim::descriptor{descriptorType, {}};
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor)
{
    delete &as_descriptor(descriptor);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t attributeName,
                                       cudnnBackendAttributeType_t attributeType, int64_t elementCount,
                                       const void *arrayOfElements)
{
    auto &attribute = as_descriptor(descriptor).attributes[attributeName] = {};
    for (int64_t i = 0; i < elementCount; i++) {
        if (attributeType == CUDNN_TYPE_BACKEND_DESCRIPTOR)
            attribute.parts.push_back(std::make_shared<sim::descriptor>(
                as_descriptor(static_cast<const cudnnBackendDescriptor_t *>(arrayOfElements)[i])));
        else
            memcpy(&attribute.numbers.emplace_back(),
                   static_cast<const char *>(arrayOfElements) + i * size_of(attributeType),
                   size_of(attributeType));
    }
    return CUDNN_STATUS_SUCCESS;
}

/* An attribute that is not set has no elements. */
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t const descriptor,
                                       cudnnBackendAttributeName_t attributeName,
                                       cudnnBackendAttributeType_t attributeType,
                                       int64_t requestedElementCount, int64_t *elementCount,
                                       void *arrayOfElements)
{
    const auto &attribute = as_descriptor(descriptor).attributes[attributeName];
    auto count = static_cast<int64_t>(attribute.numbers.size() + attribute.parts.size());
    if (elementCount)
        *elementCount = count;
    for (int64_t i = 0; arrayOfElements && i < std::min(count, requestedElementCount); i++) {
        if (attributeType == CUDNN_TYPE_BACKEND_DESCRIPTOR)
            as_descriptor(static_cast<cudnnBackendDescriptor_t *>(arrayOfElements)[i]) = *attribute.parts[i];
        else
            memcpy(static_cast<char *>(arrayOfElements) + i * size_of(attributeType), &attribute.numbers[i],
                   size_of(attributeType));
    }
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor)
{
    auto &ours = as_descriptor(descriptor);
    if (ours.type == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR && !sim::setting("SIM_NO_ALGORITHMS", 0))
        ours.attributes[CUDNN_ATTR_ENGINEHEUR_RESULTS].parts = {
            engine_config_for(ours.at(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH).parts.at(0))};
    if (ours.type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
        ours.attributes[CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE].numbers = {WORKSPACE_BYTES};
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t executionPlan,
                                  cudnnBackendDescriptor_t variantPack)
{
    if (sim::begin_call() != cudaSuccess)
        return CUDNN_STATUS_EXECUTION_FAILED;

    const descriptor &pack = as_descriptor(variantPack),
                     &engine = as_descriptor(executionPlan)
                                   .part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG)
                                   .part(CUDNN_ATTR_ENGINECFG_ENGINE);
    sim::require_device(reinterpret_cast<void *>(pack.number(CUDNN_ATTR_VARIANT_PACK_WORKSPACE)),
                        WORKSPACE_BYTES, "cuDNN's workspace");
    return sim::run_graph(engine.part(CUDNN_ATTR_ENGINE_OPERATION_GRAPH), pack, handle->stream);
}
