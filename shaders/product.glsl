// What the three kernels for y = x W^T share. Up to four matrices fill their own columns of y. With GATED there are
// two of one shape, and y = silu(x W0^T) * (x W1^T). Rows of W and columns of y are padded to multiples of 16.

layout(constant_id = 11) const bool GATED = false;
layout(constant_id = 12) const bool ADD = false;  // y += instead of y =

// `group_ends` shares the workgroups out among the matrices.
#define PRODUCT_PARAMETERS COMMON_PARAMETERS; uint y_stride; uvec4 rows, columns, group_ends
#define MATRIX_OF(group) (GATED ? 0 : uint(dot(vec3(greaterThanEqual(uvec3(group), p.group_ends.xyz)), vec3(1))))
#define FIRST_GROUP_OF(matrix) ((matrix) == 0 ? 0 : p.group_ends[(matrix) - 1])
