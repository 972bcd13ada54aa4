// The cheapest choice in each row, with its column.
__global__ void nearest(const float* costs, const float* fees, float* least, int* chosen, int rows, int cols) {
    for (int r = blockIdx.x * blockDim.x + threadIdx.x; r < rows; r += gridDim.x * blockDim.x) {
        float best = 1e30f;
        int at = -1;
        for (int c = 0; c < cols; c++) {
            float cost = costs[(size_t)r * cols + c] + fees[c];
            if (cost < best) {
                best = cost;
                at = c;
            }
        }
        least[r] = best;
        chosen[r] = at;
    }
}

void launch(const float* costs, const float* fees, float* least, int* chosen, int rows, int cols) {
    nearest<<<128, 128>>>(costs, fees, least, chosen, rows, cols);
}
