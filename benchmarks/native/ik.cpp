// A float32 matrix by quantized weights in ik_llama.cpp's ggml, for benchmarks/ik_peer.py.
#include <cstdint>
#include <cstring>
#include <vector>

#include "ggml.h"
#include "iqk/iqk_quantize.h"

struct Layer {
    ggml_context* context;
    ggml_cgraph* graph;
    ggml_tensor* result;
    ggml_cplan plan;
    std::vector<uint8_t> workspace;
};

static ggml_tensor* filled(ggml_context* context, ggml_type type, int64_t rows, int64_t depth,
                           const void* content) {
    ggml_tensor* tensor = ggml_new_tensor_2d(context, type, depth, rows);
    std::memcpy(tensor->data, content, ggml_nbytes(tensor));
    return tensor;
}

extern "C" {

Layer* layer_open(int64_t type, const void* weights, const float* input, int64_t m, int64_t k,
                  int64_t n, int64_t threads, int64_t repacked) {
    const size_t bookkeeping = ggml_graph_overhead() + 8 * ggml_tensor_overhead();
    const size_t data = n * ggml_row_size(ggml_type(type), k) + m * (k + n) * sizeof(float);
    auto layer = new Layer{ggml_init({bookkeeping + data, nullptr, false})};
    ggml_tensor* w = filled(layer->context, ggml_type(type), n, k, weights);
    if (repacked) iqk_repack_tensor(w);
    ggml_tensor* x = filled(layer->context, GGML_TYPE_F32, m, k, input);
    layer->result = ggml_mul_mat(layer->context, w, x);
    layer->graph = ggml_new_graph(layer->context);
    ggml_build_forward_expand(layer->graph, layer->result);
    layer->plan = ggml_graph_plan(layer->graph, threads);
    layer->workspace.resize(layer->plan.work_size + 64);
    layer->plan.work_data = layer->workspace.data();
    return layer;
}

void* layer_result(Layer* layer) { return layer->result->data; }

void layer_run(Layer* layer) { ggml_graph_compute(layer->graph, &layer->plan); }

void layer_close(Layer* layer) {
    ggml_free(layer->context);
    delete layer;
}

// The build leaves out attention, whose kernels take long to compile, but ggml still names these.
void iqk_fa_work_buffer_size() { __builtin_trap(); }
void iqk_flash_attn_noalibi() { __builtin_trap(); }
}
