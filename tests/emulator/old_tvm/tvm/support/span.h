// TVM's runtime names this header, which its wheel lacks. The backend makes no span.
namespace tvm::support {
template <class T, class> struct Span {
  Span(T *, T *);
};
}  // namespace tvm::support
