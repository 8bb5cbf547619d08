use super::*;

const FUNCTION: u64 = 0x1000;
const STACK: u64 = 0x8000;
/// `push rbp` at 0, `mov rbp, rsp` at 1, and from 4 on a frame by rbp. `pop rbp` at 8, and `ret` at 9.
const WITH_FRAME_POINTER: [u8; 12] = [0x41, 0x0e, 16, 0x86, 2, 0x43, 0x0d, 6, 0x45, 0x0c, 7, 8];

/// An `.eh_frame` with one function of 16 bytes, whose return address starts on top of the stack.
fn tables(augmentation: &str, instructions: &[u8]) -> Tables {
    let sized = |body: Vec<u8>| [(body.len() as u32).to_le_bytes().to_vec(), body].concat();
    let common = sized([&[0, 0, 0, 0, 1], augmentation.as_bytes(), &[0, 1, 0x78, 16, 0, 0x0c, 7, 8, 0x90, 1]].concat());
    let back = (common.len() as u32 + 4).to_le_bytes();
    let own = sized([&back[..], &FUNCTION.to_le_bytes(), &16u64.to_le_bytes(), &[0], instructions].concat());
    Tables::from_eh_frame([common, own].concat(), 0, None)
}

fn step(tables: &Tables, offset: u64, fp: u64, words: &[u64]) -> Result<Step, Stop> {
    let cursor = Cursor::interrupted(Cursor::caller(FUNCTION + offset, STACK, Some(fp)).registers);
    let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
    tables.rule(cursor.pc()).unwrap().step(&cursor, &Stack { base: STACK, bytes: &bytes })
}

/// Its pc, how far its sp is above the sample's, and its fp.
fn caller(step: Result<Step, Stop>) -> (u64, u64, Option<u64>) {
    let Ok(Step::Caller(caller)) = step else { panic!("no caller") };
    (caller.pc(), caller.sp() - STACK, caller.fp())
}

#[test]
fn each_instruction_of_a_prologue_and_an_epilogue_finds_the_caller() {
    let (tables, pc, fp) = (tables("z", &WITH_FRAME_POINTER), 0x77, 0x9000);
    assert_eq!(caller(step(&tables, 0, fp, &[pc])), (pc, 8, Some(fp)));
    assert_eq!(caller(step(&tables, 1, fp, &[fp, pc])), (pc, 16, Some(fp)));
    assert_eq!(caller(step(&tables, 4, STACK + 8, &[0, fp, pc])), (pc, 24, Some(fp)));
    // The rule for rbp is still in force, though its slot has been popped.
    assert_eq!(caller(step(&tables, 9, fp, &[pc])), (pc, 8, Some(fp)));
    assert!(tables.rule(FUNCTION + 4).unwrap().uses_frame_pointer());
    assert!(tables.rule(FUNCTION + 16).is_none() && tables.rule(FUNCTION - 1).is_none());
}

#[test]
fn a_short_copy_a_wild_pointer_and_the_root_are_told_apart() {
    let with_frame = tables("z", &WITH_FRAME_POINTER);
    assert!(matches!(step(&with_frame, 4, STACK + 64, &[0]), Err(Stop::CopyEnded)));
    assert!(matches!(step(&with_frame, 4, 8, &[0]), Err(Stop::NoCaller)));
    assert!(matches!(step(&tables("z", &[0x07, 16]), 0, 0, &[0x77]), Ok(Step::Root)));
}

#[test]
fn a_signal_s_frame_goes_by_expressions_and_gives_an_interrupted_caller() {
    // The frame's address is the word at sp + 8, and the pc is saved at sp + 16.
    let tables = tables("zS", &[0x0f, 3, 0x77, 8, 0x06, 0x10, 16, 2, 0x77, 16]);
    let Ok(Step::Caller(caller)) = step(&tables, 0, 0, &[0, 0xa000, 0x77]) else { panic!("no caller") };
    assert_eq!((caller.pc(), caller.sp(), caller.interrupted), (0x77, 0xa000, true));
}

#[test]
fn an_endless_expression_ends() {
    assert!(matches!(step(&tables("z", &[0x0f, 3, 0x2f, 0xfd, 0xff]), 0, 0, &[0]), Err(Stop::NoCaller)));
}
