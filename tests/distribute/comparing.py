import numpy as np


def assert_same(results, wanted):
    """The workers together hold each key once, as one process does, and agree with it on all the rest."""
    for name, rows in wanted["tables"].items():
        shares = [result["tables"][name] for result in results]
        assert sorted(key for share in shares for key in share) == sorted(rows), name
        for share in shares:
            for key, (values, slots, count, age) in share.items():
                assert (list(slots), count, age) == (list(rows[key][1]), *rows[key][2:]), (name, key)
                got, expected = [values, *slots.values()], [rows[key][0], *rows[key][1].values()]
                np.testing.assert_allclose(got, expected, atol=1e-5, rtol=0, err_msg=f"{name} {key}")
    for result in results:
        for name in wanted.keys() - {"tables"}:
            np.testing.assert_allclose(result[name], wanted[name], atol=1e-5, err_msg=name)
