/// Hands another macro the unwinder's functions that this library and Rust's runtime call.
macro_rules! with_unwinder_names {
    ($then:ident) => {
        $then! {
            _Unwind_Backtrace,
            _Unwind_DeleteException,
            _Unwind_GetCFA,
            _Unwind_GetDataRelBase,
            _Unwind_GetIP,
            _Unwind_GetIPInfo,
            _Unwind_GetLanguageSpecificData,
            _Unwind_GetRegionStart,
            _Unwind_GetTextRelBase,
            _Unwind_RaiseException,
            _Unwind_Resume,
            _Unwind_SetGR,
            _Unwind_SetIP
        }
    };
}
