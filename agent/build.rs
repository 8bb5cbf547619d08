fn main() {
    // The JVM unloads an agent whose entry point fails, but our signal handler and thread may live on.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // See src/glibc.rs.
    println!("cargo::rustc-cdylib-link-arg=-Wl,--wrap=gnu_get_libc_version");
    println!("cargo::rustc-cdylib-link-arg=-Wl,--wrap=__getauxval");
}
