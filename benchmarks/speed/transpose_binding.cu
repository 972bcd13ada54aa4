// Appended to the candidate, to make a PyTorch extension of it.
torch::Tensor transposed(torch::Tensor in) {
    auto out = torch::empty({in.size(1), in.size(0)}, in.options());
    launch_transpose(in.data_ptr<float>(), out.data_ptr<float>(), in.size(0), in.size(1), nullptr);
    return out;
}
