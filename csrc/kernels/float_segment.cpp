#include "float_segment.h"

namespace STANCHION_ISA {

void Segment::attend_floats(std::span<const Query> queries, size_t rotation_stride) const {
  with_type(cache.type, [&]<class T>(T) { attend_in_tiles(FloatSegment<T>(*this), queries, rotation_stride); });
}

}  // namespace STANCHION_ISA
