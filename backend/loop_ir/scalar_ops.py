"""The scalar operations that loop nests may hold."""


def _named(dialect: str, names: str) -> frozenset[str]:
    return frozenset(f"{dialect}.{name}" for name in names.split())


MULTIPLY_ADD = "multiply_add"  # our own: fused where the target can
CASTS = _named("arith", "extf truncf extsi extui trunci sitofp uitofp fptosi fptoui bitcast")
INTEGER_DIVISIONS = _named("arith", "divsi divui remsi remui floordivsi ceildivsi ceildivui")
# Reductions by these may be split over lanes, given the value that changes nothing.
ASSOCIATIVE = _named("arith", "addf mulf maximumf minimumf addi muli andi ori xori maxsi minsi maxui minui")
INSTRUCTIONS = (
    INTEGER_DIVISIONS
    | ASSOCIATIVE
    | _named("arith", "subf divf remf negf maxnumf minnumf subi shli shrsi shrui select")
    | _named("math", "absf absi ceil floor trunc round roundeven sqrt rsqrt copysign fma ctlz cttz ctpop")
)
# Called from the C library one lane at a time, unless codegen has a vector form.
LIBM = _named(
    "math",
    "exp exp2 expm1 log log2 log10 log1p powf cbrt erf erfc "
    "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh",
)
