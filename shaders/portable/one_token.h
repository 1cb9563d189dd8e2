// Whose `prepare` and `dot` multiply one token by a format. In plain Metal, the format's own.
template <typename Format, uint ACTIVATION_BYTES>
using OneToken = Format;
