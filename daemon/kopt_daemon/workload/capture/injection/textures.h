// The program's texture and surface objects. A handle is a small integer, so only those seen to be made are trusted.
#pragma once
#include "snapshot.h"

namespace kopt {

class Textures {
    struct Object {
        CUDA_RESOURCE_DESC resource;
        CUDA_TEXTURE_DESC sampling;
    };
    using Key = std::pair<uint64_t, bool>;  // The handle, and whether it is a surface's.

    std::map<Key, Object> objects_;
    std::mutex lock_;

public:
    // A surface has no `sampling`.
    void created(uint64_t handle, const CUDA_RESOURCE_DESC& resource, const CUDA_TEXTURE_DESC* sampling) {
        std::lock_guard guard(lock_);
        objects_[{handle, !sampling}] = {resource, sampling ? *sampling : CUDA_TEXTURE_DESC{}};
    }

    void destroyed(uint64_t handle, bool is_surface) {
        std::lock_guard guard(lock_);
        objects_.erase({handle, is_surface});
    }

    void freed(CUarray array) {
        std::lock_guard guard(lock_);
        for (auto each = objects_.begin(); each != objects_.end();) {
            const CUDA_RESOURCE_DESC& resource = each->second.resource;
            bool is_over_it = resource.resType == CU_RESOURCE_TYPE_ARRAY && resource.res.array.hArray == array;
            each = is_over_it ? objects_.erase(each) : std::next(each);
        }
    }

    // Those whose handle is one of the words, with their contents.
    std::vector<Json> among(const std::set<uint64_t>& words, Snapshot& snapshot) {
        std::vector<Json> found;
        for (auto& [key, object] : named(words)) {
            if (auto described = describe(object, snapshot)) {
                found.push_back(described->number("handle", key.first).number("is_surface", key.second));
            }
        }
        return found;
    }

private:
    std::map<Key, Object> named(const std::set<uint64_t>& words) {
        std::lock_guard guard(lock_);
        std::map<Key, Object> found;
        for (uint64_t word : words) found.insert(objects_.lower_bound({word, false}), objects_.upper_bound({word, true}));
        return found;
    }

    // Zero for a packed or compressed format.
    static size_t channel_bytes(CUarray_format format) {
        switch (format) {
            case CU_AD_FORMAT_UNSIGNED_INT8: case CU_AD_FORMAT_SIGNED_INT8: return 1;
            case CU_AD_FORMAT_UNSIGNED_INT16: case CU_AD_FORMAT_SIGNED_INT16: case CU_AD_FORMAT_HALF: return 2;
            case CU_AD_FORMAT_UNSIGNED_INT32: case CU_AD_FORMAT_SIGNED_INT32: case CU_AD_FORMAT_FLOAT: return 4;
            default: return 0;
        }
    }

    static std::string read_array(CUarray array, size_t row_bytes, size_t rows, size_t layers, CUstream stream) {
        std::string bytes(row_bytes * rows * layers, '\0');
        CUDA_MEMCPY3D copy{};
        copy.srcMemoryType = CU_MEMORYTYPE_ARRAY, copy.srcArray = array;
        copy.dstMemoryType = CU_MEMORYTYPE_HOST, copy.dstHost = bytes.data();
        copy.dstPitch = copy.WidthInBytes = row_bytes, copy.dstHeight = copy.Height = rows, copy.Depth = layers;
        return DRIVER(cuMemcpy3DAsync, &copy, stream) && DRIVER(cuStreamSynchronize, stream) ? bytes : "";
    }

    static std::optional<Json> describe(const Object& object, Snapshot& snapshot) {
        const auto& resource = object.resource.res;
        CUDA_ARRAY3D_DESCRIPTOR shape{};
        size_t pitch = 0;
        const char* kind = "array";
        if (object.resource.resType == CU_RESOURCE_TYPE_LINEAR) {
            kind = "linear", shape.Format = resource.linear.format, shape.NumChannels = resource.linear.numChannels;
        } else if (object.resource.resType == CU_RESOURCE_TYPE_PITCH2D) {
            kind = "pitched", pitch = resource.pitch2D.pitchInBytes;
            shape = {resource.pitch2D.width, resource.pitch2D.height, 0, resource.pitch2D.format, resource.pitch2D.numChannels};
        } else if (object.resource.resType != CU_RESOURCE_TYPE_ARRAY || !DRIVER(cuArray3DGetDescriptor, &shape, resource.array.hArray)) {
            return {};
        }
        size_t texel = channel_bytes(shape.Format) * shape.NumChannels;
        if (!texel) return {};
        if (object.resource.resType == CU_RESOURCE_TYPE_LINEAR) shape.Width = resource.linear.sizeInBytes / texel;
        size_t rows = std::max<size_t>(shape.Height, 1), layers = std::max<size_t>(shape.Depth, 1);
        pitch = std::max(pitch, shape.Width * texel);
        size_t size = pitch * (rows * layers - 1) + shape.Width * texel;
        bool are_floats = shape.Format == CU_AD_FORMAT_HALF || shape.Format == CU_AD_FORMAT_FLOAT;
        std::string bytes;
        if (snapshot.files().allowed(size, are_floats, false) == size) {
            bytes = object.resource.resType == CU_RESOURCE_TYPE_ARRAY
                        ? read_array(resource.array.hArray, pitch, rows, layers, snapshot.stream())
                        : snapshot.read(resource.linear.devPtr, size);  // A pitched one has its address there too.
        }
        unsigned extent[3] = {(unsigned)shape.Width, (unsigned)shape.Height, (unsigned)shape.Depth};
        Json layout = Json().text("kind", kind).number("format", shape.Format).number("channels", shape.NumChannels);
        layout.triple("extent", extent).number("pitch", pitch).number("flags", shape.Flags);
        layout.hex("sampling", {(const char*)&object.sampling, offsetof(CUDA_TEXTURE_DESC, reserved)});
        return snapshot.files().with_contents(Json().object("layout", layout).number("size", size), bytes, are_floats);
    }
};

}  // namespace kopt
