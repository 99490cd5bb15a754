// What a matrix whose weights were rotated asks of its input: signs, and then a Hadamard transform on each block.

layout(constant_id = 29) const uint BLOCK = 0;
// With more than one head in a group, head b * GROUPS + a first moves to a * GROUP_HEADS + b.
layout(constant_id = 30) const uint GROUPS = 1;
layout(constant_id = 31) const uint GROUP_HEADS = 1;

uint source_octet(uint octet, const uint octets) {
    const uint head_octets = octets / (GROUPS * GROUP_HEADS), head = octet / head_octets;
    return (head % GROUP_HEADS * GROUPS + head / GROUP_HEADS) * head_octets + octet % head_octets;
}
