/* Describes attention to cuDNN as a graph. The frontend reports most failures by value and some by exception,
 * and neither may reach C. */
#include "worker/device/cuda/sdpa.h"

#include <cudnn_frontend.h>

#include <cstring>
#include <dlfcn.h>

namespace frontend = cudnn_frontend;
using frontend::graph::Graph;
using frontend::graph::Tensor_attributes;
using tensor = std::shared_ptr<Tensor_attributes>;

void *frontend::cudnn_dlhandle; /* in which the frontend looks up cuDNN's functions */

struct sdpa {
    cudnnHandle_t handle;
    int architecture;
    bool is_deterministic;
};

struct sdpa_plan {
    cudnnHandle_t handle = nullptr;
    Graph graph;
    int64_t workspace_bytes = 0;
    bool is_backward = false;
};

namespace
{

/* Before 9.16 the frontend mends cuDNN's handling of some lengths with a copy from pageable memory, which
 * makes the host wait. */
constexpr size_t OLDEST_VERSION = 91600;

enum uid : int64_t { Q = 1, K, V, OUT, STATISTICS, OUT_GRADIENT, Q_GRADIENT, K_GRADIENT, V_GRADIENT };

void require(frontend::error_t result)
{
    if (result.is_bad())
        throw std::runtime_error(result.get_message());
}

void require(cudnnStatus_t result)
{
    if (result != CUDNN_STATUS_SUCCESS)
        throw std::runtime_error(frontend::detail::get_error_string(result));
}

template <class Body> status guarded(status on_failure, error *err, Body body)
{
    try {
        body();
        return STATUS_OK;
    } catch (const std::exception &failure) {
        return error_set(err, on_failure, "%.*s", static_cast<int>(strcspn(failure.what(), "\n")),
                         failure.what());
    }
}

/* A view of the heads that lie side by side in `matrix`, as [samples, heads, length, head size]. */
Tensor_attributes &as_heads(Tensor_attributes &view, uid id, const fused_attention &of, troupe_matrix matrix)
{
    auto length = static_cast<int64_t>(of.length), heads = static_cast<int64_t>(of.heads),
         size = static_cast<int64_t>(of.out.columns) / heads, stride = static_cast<int64_t>(matrix.stride);
    return view.set_uid(id)
        .set_dim({static_cast<int64_t>(matrix.rows) / length, heads, length, size})
        .set_stride({length * stride, size, stride, 1});
}

/* Packed, since cuDNN's backward pass reads no other layout before 9.26. */
Tensor_attributes &as_statistics(Tensor_attributes &view, const fused_attention &of)
{
    auto length = static_cast<int64_t>(of.length), heads = static_cast<int64_t>(of.heads);
    return view.set_uid(STATISTICS)
        .set_data_type(frontend::DataType_t::FLOAT)
        .set_dim({static_cast<int64_t>(of.out.rows) / length, heads, length, 1})
        .set_stride({heads * length, length, 1, 1});
}

tensor add_input(Graph &graph, uid id, const fused_attention &of, troupe_matrix matrix)
{
    Tensor_attributes view;
    return graph.tensor(as_heads(view, id, of, matrix));
}

float scale_of(const fused_attention &of)
{
    return std::sqrt(static_cast<float>(of.heads) / static_cast<float>(of.out.columns));
}

void describe_forward(Graph &graph, const fused_attention &of)
{
    frontend::graph::SDPA_attributes options;
    options.set_generate_stats(true).set_causal_mask(true).set_attn_scale(scale_of(of));
    tensor q = add_input(graph, Q, of, of.qkv), k = add_input(graph, K, of, of.qkv),
           v = add_input(graph, V, of, of.qkv);

    auto [out, statistics] = graph.sdpa(q, k, v, options);
    as_heads(*out, OUT, of, of.out).set_output(true);
    as_statistics(*statistics, of).set_output(true);
}

void describe_backward(Graph &graph, const fused_attention &of, bool is_deterministic)
{
    frontend::graph::SDPA_backward_attributes options;
    options.set_causal_mask(true).set_attn_scale(scale_of(of)).set_deterministic_algorithm(is_deterministic);
    tensor q = add_input(graph, Q, of, of.qkv), k = add_input(graph, K, of, of.qkv),
           v = add_input(graph, V, of, of.qkv), out = add_input(graph, OUT, of, of.out),
           out_gradient = add_input(graph, OUT_GRADIENT, of, of.out_gradient);
    Tensor_attributes statistics;

    auto [q_gradient, k_gradient, v_gradient] =
        graph.sdpa_backward(q, k, v, out, out_gradient, graph.tensor(as_statistics(statistics, of)), options);
    as_heads(*q_gradient, Q_GRADIENT, of, of.qkv_gradient).set_output(true);
    as_heads(*k_gradient, K_GRADIENT, of, of.qkv_gradient).set_output(true);
    as_heads(*v_gradient, V_GRADIENT, of, of.qkv_gradient).set_output(true);
}

/* Given the architecture, and told that no CUDA graph is captured, the frontend needs no CUDA runtime of its
 * own beside the module's static one. */
void describe(Graph &graph, const sdpa &cudnn, const fused_attention &of, bool is_backward)
{
    using frontend::DataType_t;
    graph.set_io_data_type(of.qkv.type == TROUPE_BFLOAT16 ? DataType_t::BFLOAT16 : DataType_t::HALF)
        .set_intermediate_data_type(DataType_t::FLOAT)
        .set_compute_data_type(DataType_t::FLOAT)
        .set_sm_version(cudnn.architecture)
        .set_cuda_graph_retention(frontend::CudaGraphRetention_t::NONE);
    if (is_backward)
        describe_backward(graph, of, cudnn.is_deterministic);
    else
        describe_forward(graph, of);
}

void compile(Graph &graph, const sdpa &cudnn)
{
    require(graph.build_operation_graph(cudnn.handle));
    require(graph.create_execution_plans({frontend::HeurMode_t::A}));
    if (cudnn.is_deterministic)
        graph.deselect_numeric_notes({frontend::NumericalNote_t::NONDETERMINISTIC});
    require(graph.check_support());
    require(graph.build_plans());
}

void *part_of(troupe_matrix qkv, size_t index)
{
    return static_cast<uint16_t *>(qkv.data) + index * (qkv.columns / 3);
}

} // namespace

status sdpa_load(const char *library, error *err)
{
    frontend::cudnn_dlhandle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
    if (!frontend::cudnn_dlhandle)
        return error_set(err, STATUS_INVALID, "cuDNN cannot be loaded: %s", dlerror());

    return guarded(STATUS_INVALID, err, [] {
        size_t version = frontend::detail::get_backend_version();
        if (version < OLDEST_VERSION)
            throw std::runtime_error("cuDNN " + frontend::detail::convert_version_to_str(version) +
                                     " is older than " +
                                     frontend::detail::convert_version_to_str(OLDEST_VERSION));
    });
}

status sdpa_open(cudaStream_t stream, int architecture, bool is_deterministic, sdpa **out, error *err)
{
    auto *cudnn = new sdpa{nullptr, architecture, is_deterministic};
    status result = guarded(STATUS_FAILED, err, [&] {
        require(frontend::detail::create_handle(&cudnn->handle));
        require(frontend::detail::set_stream(cudnn->handle, stream));
    });
    if (result == STATUS_OK)
        *out = cudnn;
    else
        sdpa_close(cudnn);
    return result;
}

void sdpa_close(sdpa *cudnn)
{
    if (cudnn && cudnn->handle)
        frontend::detail::destroy_handle(cudnn->handle);
    delete cudnn;
}

status sdpa_plan_create(sdpa *cudnn, const fused_attention *attention, bool is_backward, sdpa_plan **out,
                        error *err)
{
    auto plan = std::make_unique<sdpa_plan>();
    plan->handle = cudnn->handle;
    plan->is_backward = is_backward;
    status result = guarded(STATUS_INVALID, err, [&] {
        describe(plan->graph, *cudnn, *attention, is_backward);
        require(plan->graph.validate());
    });
    if (result != STATUS_OK)
        return result;

    return guarded(STATUS_FAILED, err, [&] {
        compile(plan->graph, *cudnn);
        require(plan->graph.get_workspace_size(plan->workspace_bytes));
        *out = plan.release();
    });
}

void sdpa_plan_destroy(sdpa_plan *plan)
{
    delete plan;
}

size_t sdpa_plan_workspace_bytes(const sdpa_plan *plan)
{
    return static_cast<size_t>(plan->workspace_bytes);
}

/* The frontend takes the pointers in the order of their uids. */
status sdpa_plan_run(sdpa_plan *plan, const fused_attention *attention, void *workspace, error *err)
{
    void *pointers[V_GRADIENT] = {part_of(attention->qkv, 0), part_of(attention->qkv, 1),
                                  part_of(attention->qkv, 2), attention->out.data,
                                  attention->statistics,      attention->out_gradient.data};
    for (size_t part = 0; plan->is_backward && part < 3; part++)
        pointers[Q_GRADIENT - 1 + part] = part_of(attention->qkv_gradient, part);

    int count = plan->is_backward ? V_GRADIENT : STATISTICS;
    return guarded(STATUS_FAILED, err,
                   [&] { require(plan->graph.execute(plan->handle, pointers, count, workspace)); });
}
