//! Checks the numbers and layouts of `sys` against the headers of a real JDK, by compiling C assertions.

use std::fmt::Write;
use std::mem::offset_of;
use std::path::PathBuf;
use std::process::Command;

use stackweave_jvmti::sys::{self, Capability, Event, Function};

#[test]
fn bindings_agree_with_the_headers() {
    let tools = std::env::var_os("STACKWEAVE_TOOLS").expect("STACKWEAVE_TOOLS is not set: run `make test`");
    let include = PathBuf::from(tools).join("jdk25/lib/jvm/include");
    let mut c = String::from("#include <assert.h>\n#include <stddef.h>\n#include <jvmticmlr.h>\n#include <jvmti.h>\n");
    c.insert_str(0, "#include <jni.h>\n");
    c.push_str("int main(void) {\n");
    let mut equal = |expression: String, value: usize| writeln!(c, "assert(({expression}) == {value}u);").unwrap();
    equal("JVMTI_VERSION_1_2".into(), sys::VERSION as usize);
    equal("JVMTI_CMLR_INLINE_INFO".into(), sys::INLINE_INFO as usize);
    equal("sizeof(jvmtiCapabilities)".into(), size_of::<u128>());
    for &(function, name) in Function::ALL {
        equal(format!("offsetof(struct jvmtiInterface_1_, {name}) / 8 + 1"), function as usize);
    }
    for &(event, name) in Event::ALL {
        equal(format!("JVMTI_EVENT_{name}"), event as usize);
        let field = format!("{event:?}").replace("Vm", "VM");
        equal(format!("offsetof(jvmtiEventCallbacks, {field}) / 8"), event as usize - sys::FIRST_EVENT);
    }
    equal("offsetof(struct jvmtiInterface_1_, GetConstantPool) / 8 + 1".into(), sys::GET_CONSTANT_POOL);
    let capabilities = Capability::ALL.iter().map(|(capability, name)| (*capability as u32, *name));
    for (capability, name) in capabilities.chain([(sys::CAN_GET_CONSTANT_POOL, "can_get_constant_pool")]) {
        let set = format!("(union {{ jvmtiCapabilities c; unsigned long bits; }}){{ .c = {{ .{name} = 1 }} }}");
        equal(format!("__builtin_ctzl(({set}).bits)"), capability as usize);
    }
    macro_rules! layout {
        ($ours:ty, $theirs:literal, $($field:ident),*) => {
            equal(format!("sizeof({})", $theirs), size_of::<$ours>());
            $(equal(format!("offsetof({}, {})", $theirs, stringify!($field)), offset_of!($ours, $field));)*
        };
    }
    layout!(sys::ThreadInfo, "jvmtiThreadInfo", name, priority, is_daemon, thread_group, context_class_loader);
    layout!(sys::LineNumberEntry, "jvmtiLineNumberEntry", start_location, line_number);
    layout!(sys::FrameInfo, "jvmtiFrameInfo", method, location);
    layout!(sys::RecordHeader, "jvmtiCompiledMethodLoadRecordHeader", kind, next);
    layout!(sys::InlineRecord, "jvmtiCompiledMethodLoadInlineRecord", header, numpcs, pcinfo);
    layout!(sys::PcStackInfo, "PCStackInfo", pc, numstackframes, methods, bcis);
    c.push_str("}\n");

    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("check.c"), c).unwrap();
    let mut cc = Command::new("cc");
    cc.current_dir(&dir).arg("-I").arg(&include).arg("-I").arg(include.join("linux")).args(["check.c", "-o", "check"]);
    assert!(cc.status().unwrap().success());
    assert!(Command::new(dir.path().join("check")).status().unwrap().success());
}
