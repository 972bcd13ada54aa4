// CUDA arrays, textures and surfaces in a dry run. It is a part of program.cpp, inside its `extern "C"`.

// Its rows lie one after the other in a block of device memory.
struct cudaArray {
    CUDA_ARRAY3D_DESCRIPTOR shape;
    size_t texel;
    cudaPitchedPtr memory;
};

static std::pair<CUarray_format, unsigned> format_of(const cudaChannelFormatDesc& channels) {
    int first = channels.f == cudaChannelFormatKindSigned ? CU_AD_FORMAT_SIGNED_INT8 : CU_AD_FORMAT_UNSIGNED_INT8;
    int real = channels.x == 16 ? CU_AD_FORMAT_HALF : CU_AD_FORMAT_FLOAT;
    int format = channels.f > cudaChannelFormatKindFloat ? 0 : channels.f == cudaChannelFormatKindFloat ? real : first + channels.x / 16;
    return {CUarray_format(format), 1u + !!channels.y + !!channels.z + !!channels.w};
}

cudaChannelFormatDesc cudaCreateChannelDesc(int x, int y, int z, int w, cudaChannelFormatKind kind) { return {x, y, z, w, kind}; }

cudaError_t cudaMalloc3DArray(cudaArray_t* made, const cudaChannelFormatDesc* channels, cudaExtent extent, unsigned flags) {
    auto [format, count] = format_of(*channels);
    size_t texel = count * channels->x / 8, rows = std::max<size_t>(extent.height, 1), pitch = extent.width * texel;
    *made = new cudaArray{{extent.width, extent.height, extent.depth, format, count, flags}, texel, {nullptr, pitch, pitch, rows}};
    return cudaMalloc(&(*made)->memory.ptr, pitch * rows * std::max<size_t>(extent.depth, 1));
}

cudaError_t cudaMallocArray(cudaArray_t* made, const cudaChannelFormatDesc* channels, size_t width, size_t height, unsigned flags) {
    return cudaMalloc3DArray(made, channels, {width, height, 0}, flags);
}

cudaError_t cudaFreeArray(cudaArray_t array) {
    state().recorder.textures.freed((CUarray)array);
    return cudaFree(array ? array->memory.ptr : nullptr);
}

cudaError_t cudaMemcpyToArray(cudaArray_t to, size_t x, size_t y, const void* from, size_t size, cudaMemcpyKind kind) {
    return cudaMemcpy((char*)to->memory.ptr + y * to->memory.pitch + x, from, size, kind);
}

cudaError_t cudaMemcpy2DToArray(cudaArray_t to, size_t x, size_t y, const void* from, size_t pitch, size_t width, size_t height,
                                cudaMemcpyKind kind) {
    return cudaMemcpy2D((char*)to->memory.ptr + y * to->memory.pitch + x, to->memory.pitch, from, pitch, width, height, kind);
}

// An array's position, and the width where one takes part, count texels. The others count bytes.
cudaError_t cudaMemcpy3D(const cudaMemcpy3DParms* copy) {
    auto layer = [](cudaArray_t array, cudaPitchedPtr memory, cudaPos at, size_t z) {
        memory = array ? array->memory : memory;
        return std::pair((char*)memory.ptr + ((at.z + z) * memory.ysize + at.y) * memory.pitch + at.x * (array ? array->texel : 1), memory.pitch);
    };
    cudaArray_t array = copy->dstArray ? copy->dstArray : copy->srcArray;
    for (size_t z = 0; z < copy->extent.depth; ++z) {
        auto [to, to_pitch] = layer(copy->dstArray, copy->dstPtr, copy->dstPos, z);
        auto [from, from_pitch] = layer(copy->srcArray, copy->srcPtr, copy->srcPos, z);
        cudaMemcpy2D(to, to_pitch, from, from_pitch, copy->extent.width * (array ? array->texel : 1), copy->extent.height, copy->kind);
    }
    return cudaSuccess;
}

// A linear resource starts as a pitched one does, with its bytes for the width.
static CUDA_RESOURCE_DESC resource_of(const cudaResourceDesc& memory) {
    CUDA_RESOURCE_DESC resource{(CUresourcetype)memory.resType};
    if (memory.resType == cudaResourceTypeArray) return resource.res.array.hArray = (CUarray)memory.res.array.array, resource;
    auto [address, channels, width, height, pitch] = memory.res.pitch2D;
    auto [format, count] = format_of(channels);
    return resource.res.pitch2D = {(CUdeviceptr)address, format, count, width, height, pitch}, resource;
}

// Over a view or mipmaps, only the handle is made.
cudaError_t cudaCreateTextureObject(cudaTextureObject_t* handle, const cudaResourceDesc* memory, const cudaTextureDesc* reading,
                                    const cudaResourceViewDesc* view) {
    std::lock_guard guard(state().lock);
    *handle = ++state().textures;
    if (view || memory->resType == cudaResourceTypeMipmappedArray) return cudaSuccess;
    CUDA_RESOURCE_DESC resource = resource_of(*memory);
    auto format = memory->resType == cudaResourceTypeArray ? memory->res.array.array->shape.Format : resource.res.pitch2D.format;
    bool is_float = format == CU_AD_FORMAT_HALF || format == CU_AD_FORMAT_FLOAT;
    CUDA_TEXTURE_DESC sampling{};
    for (int axis = 0; axis < 3; ++axis) sampling.addressMode[axis] = (CUaddress_mode)reading->addressMode[axis];
    std::copy_n(reading->borderColor, 4, sampling.borderColor);
    sampling.filterMode = (CUfilter_mode)reading->filterMode;
    if (!is_float && reading->readMode == cudaReadModeElementType) sampling.flags |= CU_TRSF_READ_AS_INTEGER;
    if (reading->normalizedCoords) sampling.flags |= CU_TRSF_NORMALIZED_COORDINATES;
    if (reading->sRGB) sampling.flags |= CU_TRSF_SRGB;
    state().recorder.textures.created(*handle, resource, &sampling);
    return cudaSuccess;
}

// From here on, any kernel may have written the array.
cudaError_t cudaCreateSurfaceObject(cudaSurfaceObject_t* handle, const cudaResourceDesc* memory) {
    std::lock_guard guard(state().lock);
    if (auto* block = block_at(memory->res.array.array->memory.ptr)) block->second.is_stale = true;
    state().recorder.textures.created(*handle = ++state().textures, resource_of(*memory), nullptr);
    return cudaSuccess;
}

CUresult cuArray3DGetDescriptor(CUDA_ARRAY3D_DESCRIPTOR* shape, CUarray array) { return *shape = ((cudaArray_t)array)->shape, CUDA_SUCCESS; }

// The recorder only ever reads a whole array.
CUresult cuMemcpy3DAsync(const CUDA_MEMCPY3D* copy, CUstream stream) {
    auto from = (CUdeviceptr)((cudaArray_t)copy->srcArray)->memory.ptr;
    return cuMemcpyAsync((CUdeviceptr)copy->dstHost, from, copy->WidthInBytes * copy->Height * copy->Depth, stream);
}
