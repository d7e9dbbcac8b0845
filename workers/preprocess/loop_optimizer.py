"""Inserts `break` into template loops whose remaining iterations have no effect.

Templates written for Jinja without `break` set a flag and skip the body of the remaining iterations. Gemma 4's does
so in a nested loop over all messages, which takes quadratic time.
"""

from jinja2 import nodes


def insert_loop_breaks(template: nodes.Template) -> nodes.Template:
    """Add `break` to each loop of `template` whose body is one `if` on a flag, in the branch that is empty.

    A skipped iteration cannot change the flag, so all later iterations would be skipped too.
    """
    for loop in template.find_all(nodes.For):
        match loop:
            case nodes.For(target=nodes.Name(name=variable), body=[nodes.If() as guard], else_=[], recursive=False):
                if not guard.body and _is_flag_test(guard.test, variable):
                    guard.body = [nodes.Break(lineno=guard.lineno)]
                elif not (guard.elif_ or guard.else_) and _is_flag_test(guard.test, variable):
                    guard.else_ = [nodes.Break(lineno=guard.lineno)]
    return template


def _is_flag_test(test: nodes.Node, loop_variable: str) -> bool:
    """Return True if `test` is `x.flag` or `not x.flag`, where `x` is neither `loop_variable` nor `loop`."""
    match test.node if isinstance(test, nodes.Not) else test:
        case nodes.Getattr(node=nodes.Name(name=object_name)):
            return object_name not in (loop_variable, "loop")
    return False
