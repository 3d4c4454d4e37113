//! Naming the types of kernels' parameters in C++. Debug information lacks their namespaces.

use super::{Kernel, Param, TypeId};

/// `cudrive_leaf<T>::type` is `T` without pointers and arrays. `cudrive_param<I, F>::type` is a parameter of `F`.
pub(super) const HELPERS: &str = "
template <class T> struct cudrive_leaf { using type = T; };
template <class T> struct cudrive_leaf<T *> : cudrive_leaf<T> {};
template <class T> struct cudrive_leaf<T *const> : cudrive_leaf<T> {};
template <class T> struct cudrive_leaf<T *__restrict__> : cudrive_leaf<T> {};
template <class T> struct cudrive_leaf<T &> : cudrive_leaf<T> {};
template <class T, decltype(sizeof 0) N> struct cudrive_leaf<T[N]> : cudrive_leaf<T> {};
template <int I, class F> struct cudrive_param;
template <class T, class... Rest> struct cudrive_param<0, void(T, Rest...)> { using type = T; };
template <int I, class T, class... Rest>
struct cudrive_param<I, void(T, Rest...)> : cudrive_param<I - 1, void(Rest...)> {};
";

/// Returns each parameter that has a type, with an expression for that type that needs [`HELPERS`].
///
/// The expression is not valid for an `extern "C"` kernel in a namespace.
pub(super) fn params(kernels: &[Kernel]) -> impl Iterator<Item = (&Param, TypeId, String)> {
    kernels.iter().flat_map(|kernel| {
        let function = match kernel.demangled() {
            (_, Some(params)) => format!("void{params}"),
            (name, None) => format!("decltype({name})"),
        };
        let params = kernel.params.iter().enumerate();
        params.filter_map(move |(index, param)| {
            Some((param, param.ty?, format!("cudrive_param<{index}, {function}>::type")))
        })
    })
}
