from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import threadpool_info, threadpool_limits

from voxkin.kernels.executor import serial_blas


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_serial_blas_restores_thread_counts_after_outermost_exit():
    with threadpool_limits(2):
        expected = get_blas_thread_counts()
        with serial_blas:
            with serial_blas:
                pass
            assert 1 in get_blas_thread_counts()
        assert get_blas_thread_counts() == expected


def test_serial_blas_limits_blas_from_any_thread():
    def get_serial_thread_counts():
        with serial_blas:
            return get_blas_thread_counts()

    initial_info = threadpool_info()
    with ThreadPoolExecutor(1) as pool:
        assert get_serial_thread_counts() == {1}
        assert pool.submit(get_serial_thread_counts).result() == {1}
        assert get_serial_thread_counts() == {1}
    assert threadpool_info() == initial_info
