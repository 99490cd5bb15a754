// A choice names an expert and its place in the bound matrices, which differ where those are a cache.
// An expert's number alone is the choice of it in its own place.

uint choice_of(uint expert, uint place) { return place | (expert ^ place) << 16; }
uint place_of(uint choice) { return choice & 0xFFFFu; }
uint expert_of(uint choice) { return (choice ^ choice >> 16) & 0xFFFFu; }

// What a slot past an expert's last token holds. Its low bits name the first token, which is safe to read.
const uint SPARE_SLOT = 1u << 31;
