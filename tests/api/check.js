// Holds the public Rust items to what has been released, and to what has been added on purpose.
//
//   node check.js DOC_DIR           fails unless every line of released.txt holds, and added.txt has all the others
//   node check.js DOC_DIR --list    prints the lines
//
// DOC_DIR has rustdoc's JSON. A line is one promise: what a program could come to rely on, and no later line can break.
'use strict';
const fs = require('fs');
const path = require('path');

const CRATES = ['stackweave', 'stackweave_agent', 'stackweave_jvmti', 'stackweave_limits', 'stackweave_node', 'stackweave_wire'];
const NO_PROMISE = 'stackweave::testing';
/** Those that no program can name. */
const UNSTABLE_TRAITS = ['Freeze', 'UnsafeUnpin', 'StructuralPartialEq'];

/** The name and the content of a variant in the JSON. */
const variant = (value) => (typeof value === 'string' ? [value] : Object.entries(value)[0]);
const listed = (open, items, close) => (items.length ? `${open}${items.join(', ')}${close}` : '');

/** Every public path of a crate, with its item. */
function* publicItems(crate, module, prefix) {
  for (const child of module.inner.module.items.map((id) => crate.index[id])) {
    const use = child.inner.use;
    const item = use ? (crate.index[use.id] ?? child) : child;
    const name = `${prefix}::${use ? use.name : item.name}`;
    if (use?.is_glob) yield* publicItems(crate, item, prefix);
    else if (name !== NO_PROMISE) {
      yield [name, item];
      if (item.inner.module) yield* publicItems(crate, item, name);
    }
  }
}

/** Spells types by their first public paths, so that moving one behind its re-export changes nothing. */
class Speller {
  constructor(crate, items) {
    this.crate = crate;
    this.names = new Map(items.toSorted(([a], [b]) => (a < b ? 1 : -1)).map(([name, item]) => [item.id, name]));
  }

  path({ id, path: written, args }) {
    const alias = this.crate.index[id]?.inner.type_alias;
    if (alias && !alias.generics.params.length) return this.type(alias.type);
    const name = this.names.get(id) ?? this.crate.paths[id]?.path.at(-1) ?? written;
    if (args?.parenthesized) return `${name}${this.signature(args.parenthesized.inputs, args.parenthesized.output)}`;
    const { args: given = [], constraints = [] } = args?.angle_bracketed ?? {};
    const types = given.filter((arg) => arg.lifetime !== "'_").map((arg) => arg.lifetime ?? arg.const?.expr ?? this.type(arg.type));
    const bound = constraints.map(({ name, binding }) => `${name} = ${binding.equality ? this.type(binding.equality.type) : this.bounds(binding.constraint)}`);
    return name + listed('<', [...types, ...bound], '>');
  }

  bounds(bounds) {
    return bounds.map((bound) => (bound.trait_bound ? (bound.trait_bound.modifier === 'maybe' ? '?' : '') + this.path(bound.trait_bound.trait) : bound.outlives)).join(' + ');
  }

  signature(inputs, output) {
    return `(${inputs.map((type) => this.type(type)).join(', ')})${output ? ` -> ${this.type(output)}` : ''}`;
  }

  type(type) {
    const [kind, own] = variant(type);
    switch (kind) {
      case 'primitive': case 'generic': return own;
      case 'resolved_path': return this.path(own);
      case 'tuple': return this.signature(own);
      case 'slice': return `[${this.type(own)}]`;
      case 'array': return `[${this.type(own.type)}; ${own.len}]`;
      case 'borrowed_ref': return `&${own.lifetime ? `${own.lifetime} ` : ''}${own.is_mutable ? 'mut ' : ''}${this.type(own.type)}`;
      case 'raw_pointer': return `*${own.is_mutable ? 'mut' : 'const'} ${this.type(own.type)}`;
      case 'impl_trait': return `impl ${this.bounds(own)}`;
      case 'dyn_trait': return `dyn ${own.traits.map(({ trait }) => this.path(trait)).join(' + ')}`;
      case 'function_pointer': return this.function('', own);
      case 'qualified_path': return `${this.type(own.self_type)}::${own.name}`;
      default: throw new Error(`rustdoc has a kind of type that this script lacks: ${kind}`);
    }
  }

  generics({ params = [], where_predicates: predicates = [] } = {}) {
    const named = params.filter(({ kind }) => !kind.type?.is_synthetic);
    const own = named.map(({ name, kind }) => (kind.type?.bounds.length ? `${name}: ${this.bounds(kind.type.bounds)}` : name));
    const more = predicates.map(({ bound_predicate: { type, bounds } }) => `${this.type(type)}: ${this.bounds(bounds)}`);
    return listed('<', [...own, ...more], '>');
  }

  function(name, { sig, generics, header }) {
    const qualifiers = `${header.is_const ? 'const ' : ''}${header.is_unsafe ? 'unsafe ' : ''}`;
    return `${qualifiers}fn ${name}${this.generics(generics)}${this.signature(sig.inputs.map(([, type]) => type), sig.output)}`;
  }

  /** The public fields of a struct or a variant, and whether it has others. */
  fields(kind) {
    const [, own] = variant(kind);
    const ids = own?.fields ?? own ?? [];
    const fields = ids.filter((id) => id !== null).map((id) => this.crate.index[id]);
    return { fields: fields.map((field) => `${field.name}: ${this.type(field.inner.struct_field)}`), isOpen: own?.has_stripped_fields || ids.includes(null) };
  }

  /** A type that can gain no member has them all on its one line. */
  * members(head, members, isOpen) {
    yield isOpen ? `${head} { .. }` : `${head} { ${members.join(', ')} }`;
    if (isOpen) yield* members.map((member) => `${head} has ${member}`);
  }

  * impls(name, ids) {
    for (const impl of ids.map((id) => this.crate.index[id].inner.impl)) {
      if (!impl.trait) {
        for (const item of impl.items.map((id) => this.crate.index[id])) yield* this.lines(`${name}::${item.name}`, item);
      } else if (!impl.blanket_impl && !impl.is_negative && !UNSTABLE_TRAITS.includes(this.path(impl.trait))) {
        yield `impl ${this.path(impl.trait)} for ${impl.for.resolved_path && !this.names.has(impl.for.resolved_path.id) ? this.type(impl.for) : name}`;
      }
    }
  }

  * lines(name, item) {
    const [kind, own] = variant(item.inner);
    const head = `${kind} ${name}${this.generics(own?.generics)}`;
    const isMarkedOpen = JSON.stringify(item.attrs).includes('non_exhaustive');
    if (kind === 'function') yield this.function(name, own);
    else if (kind === 'struct') {
      const { fields, isOpen } = this.fields(own.kind);
      yield* this.members(head, fields, isOpen || isMarkedOpen);
    } else if (kind === 'enum') {
      const variants = own.variants.map((id) => this.crate.index[id]);
      yield* this.members(head, variants.map(({ name, inner }) => name + listed('(', this.fields(inner.variant.kind).fields, ')')), isMarkedOpen);
    } else if (kind === 'trait') {
      const items = own.items.map((id) => this.crate.index[id]);
      const required = items.filter((member) => !member.inner.function?.has_body).map((member) => member.name);
      yield `${head}${own.bounds.length ? `: ${this.bounds(own.bounds)}` : ''} requires { ${required.join(', ')} }`;
      for (const member of items) yield* this.lines(`${name}::${member.name}`, member);
    } else yield own?.type ? `${head}: ${this.type(own.type)}` : head;
    if (kind === 'struct' || kind === 'enum') yield* this.impls(name, own.impls);
  }
}

function promises(dir) {
  const lines = new Set();
  for (const file of CRATES.map((name) => path.join(dir, `${name}.json`)).filter((file) => fs.existsSync(file))) {
    const crate = JSON.parse(fs.readFileSync(file, 'utf8'));
    const root = crate.index[crate.root];
    const items = [...publicItems(crate, root, root.name)];
    const speller = new Speller(crate, items);
    for (const [name, item] of items) for (const line of speller.lines(name, item)) lines.add(line);
  }
  return [...lines].sort();
}

const [dir, flag] = process.argv.slice(2);
const present = promises(dir);
if (flag === '--list') console.log(present.join('\n'));
else {
  const read = (name) => fs.readFileSync(path.join(__dirname, name), 'utf8').split('\n').filter(Boolean);
  const [released, added] = [read('released.txt'), read('added.txt')];
  const without = (lines, others) => lines.filter((line) => !others.includes(line));
  const faults = [
    ['Released, and no longer so. Keep each through an adapter in sidecar/src/released:', without(released, present)],
    ['Public, and not in tests/api/added.txt. Make each private, or list it there:', without(present, [...released, ...added])],
    ['In tests/api/added.txt, and no longer so:', without(added, present)],
  ].filter(([, lines]) => lines.length);
  for (const [title, lines] of faults) console.error(`${title}\n${lines.join('\n')}\n`);
  process.exitCode = faults.length ? 1 : 0;
}
