"""Ordinary NumPy programs, as a scientist would write them. None is shaped for matmill.

`PROGRAMS` has each with what makes its arguments.
"""

import math

import numpy as np
import scipy.linalg
import scipy.special
import scipy.stats

PROGRAMS = {}


def on(make):
    def register(function):
        PROGRAMS[function] = make
        return function

    return register


def labelled(rng, n, d, classes):
    return rng.normal(size=(n, d)), rng.integers(0, classes, n)


def stochastic(rng, *shape):
    return rng.dirichlet(np.ones(shape[-1]), shape[:-1])


def edges(rng, n, m):
    return rng.integers(0, n, m), rng.integers(0, n, m)


# Clustering


@on(lambda rng: (rng.normal(size=(5000, 16)), 8))
def k_means(X, k):
    centres = X[:k].copy()
    for _ in range(10):
        distances = ((X[:, None, :] - centres[None, :, :]) ** 2).sum(axis=2)
        labels = distances.argmin(axis=1)
        for j in range(k):
            centres[j] = X[labels == j].mean(axis=0)
    return centres


@on(lambda rng: (rng.normal(size=(20000, 8)), rng.normal(size=(6, 8)), np.ones((6, 8))))
def gaussian_mixture_step(X, means, variances):
    squares = (X[:, None] - means) ** 2 / variances
    log_p = -0.5 * (squares + np.log(2 * np.pi * variances)).sum(-1)
    shares = np.exp(log_p - scipy.special.logsumexp(log_p, axis=1, keepdims=True))
    counts = shares.sum(0)
    new_means = shares.T @ X / counts[:, None]
    return counts / len(X), new_means, shares.T @ X**2 / counts[:, None] - new_means**2


@on(lambda rng: (rng.normal(size=(700, 2)), 0.5))
def mean_shift(X, bandwidth):
    points = X.copy()
    for _ in range(5):
        distances = np.linalg.norm(points[:, None] - X[None], axis=-1)
        weights = np.exp(-0.5 * (distances / bandwidth) ** 2)
        points = weights @ X / weights.sum(1, keepdims=True)
    return points


@on(lambda rng: (*labelled(rng, 2000, 32, 4), rng.normal(size=(300, 32))))
def nearest_neighbours(X, y, queries):
    distances = (queries**2).sum(1)[:, None] - 2 * queries @ X.T + (X**2).sum(1)
    votes = y[np.argsort(distances, axis=1)[:, :5]]
    return (votes[:, :, None] == np.arange(4)).sum(1).argmax(1)


# Kernels


@on(lambda rng: (rng.normal(size=(400, 5)), rng.normal(size=400), rng.normal(size=(200, 5))))
def gaussian_process(X, y, new):
    def rbf(A, B):
        return np.exp(-0.5 * np.sum((A[:, None, :] - B[None, :, :]) ** 2, axis=-1))

    factor = scipy.linalg.cho_factor(rbf(X, X) + 0.1 * np.eye(len(X)), lower=True)
    return rbf(new, X) @ scipy.linalg.cho_solve(factor, y)


@on(lambda rng: (rng.normal(size=5000), 0.2))
def kernel_density(samples, h):
    grid = np.linspace(samples.min(), samples.max(), 400)
    u = (grid[:, None] - samples[None, :]) / h
    return np.exp(-(u**2) / 2).sum(axis=1) / (len(samples) * h * math.sqrt(2 * math.pi))


@on(lambda rng: (rng.random((300, 2)), rng.random((400, 2))))
def sinkhorn(x, y):
    K = np.exp(-((x[:, None] - y[None]) ** 2).sum(-1) / 0.05)
    u, a, b = np.ones(len(x)), 1 / len(x), 1 / len(y)
    for _ in range(50):
        v = b / (K.T @ u)
        u = a / (K @ v)
    return u[:, None] * K * v


@on(lambda rng: (rng.uniform(-80, 80, 700), rng.uniform(-180, 180, 700)))
def haversine(lat, lon):
    lat, lon = np.radians(lat), np.radians(lon)
    a = np.sin((lat[:, None] - lat) / 2) ** 2
    a += np.cos(lat[:, None]) * np.cos(lat) * np.sin((lon[:, None] - lon) / 2) ** 2
    return 2 * 6371 * np.arcsin(np.sqrt(a))


# Regression and statistics


@on(lambda rng: (*labelled(rng, 5000, 20, 2), 0.1))
def logistic_regression(X, y, rate):
    w, b = np.zeros(X.shape[1]), 0.0
    for _ in range(50):
        p = scipy.special.expit(X @ w + b)
        w -= rate * X.T @ (p - y) / len(y)
        b -= rate * np.mean(p - y)
    loss = -np.mean(y * np.log(p) + (1 - y) * np.log(1 - p))
    return w, float(loss)


@on(lambda rng: (rng.normal(size=(300, 100)) / 30, rng.normal(size=300), 0.01))
def lasso(A, b, penalty):
    x = np.zeros(A.shape[1])
    for _ in range(100):
        z = x - A.T @ (A @ x - b)
        x = np.sign(z) * np.maximum(np.abs(z) - penalty, 0)
    return x


@on(
    lambda rng: (*labelled(rng, 512, 64, 10), rng.normal(size=(64, 128)) / 8, rng.random((128, 10)))
)
def backpropagation(X, y, W1, W2):
    hidden = np.maximum(X @ W1, 0)
    scores = hidden @ W2
    p = np.exp(scores - scores.max(1, keepdims=True))
    p /= p.sum(1, keepdims=True)
    loss = -np.log(p[np.arange(len(y)), y]).mean()
    p[np.arange(len(y)), y] -= 1
    back = p @ W2.T
    back[hidden <= 0] = 0
    return loss, X.T @ back / len(y), hidden.T @ p / len(y)


@on(lambda rng: (rng.normal(size=(4000, 50)),))
def principal_components(X):
    Z = (X - X.mean(0)) / X.std(0)
    values, vectors = np.linalg.eigh(np.cov(Z, rowvar=False))
    order = np.argsort(values)[::-1]
    return np.abs(Z @ vectors[:, order[:3]]), np.cumsum(values[order]) / values.sum()


@on(lambda rng: (np.where(rng.random((20000, 20)) < 0.05, np.nan, rng.normal(size=(20000, 20))),))
def clean_table(X):
    z = (X - np.nanmean(X, axis=0)) / np.nanstd(X, axis=0)
    z[np.isnan(z)] = 0
    return np.clip(z, -3, 3)


@on(lambda rng: (rng.normal(size=500), rng.integers(0, 500, (1000, 500))))
def bootstrap(sample, draws):
    resampled = sample[draws]
    t = resampled.mean(1) / resampled.std(1, ddof=1)
    return np.sort(t)[[25, 974]], np.median(t)


@on(lambda rng: (rng.random(200_000), rng.random(200_000) < 0.3))
def area_under_roc(scores, is_positive):
    hits = is_positive[np.argsort(-scores)]
    return np.trapezoid(np.cumsum(hits) / hits.sum(), np.cumsum(~hits) / (~hits).sum())


@on(lambda rng: (rng.normal(size=500_000), rng.integers(0, 100, 500_000)))
def group_scores(values, groups):
    counts = np.bincount(groups)
    centred = values - (np.bincount(groups, values) / counts)[groups]
    return centred / np.sqrt(np.bincount(groups, centred**2) / counts)[groups]


# Hidden Markov models and filters


@on(lambda rng: (stochastic(rng, 12, 12), stochastic(rng, 12, 30), rng.integers(0, 30, 400)))
def forward_algorithm(A, B, observations):
    alpha, log_likelihood = np.full(len(A), 1 / len(A)), 0.0
    for o in observations:
        alpha = (alpha @ A) * B[:, o]
        total = alpha.sum()
        alpha = alpha / total
        log_likelihood += np.log(total)
    return alpha, log_likelihood


@on(lambda rng: (np.log(stochastic(rng, 16, 16)), np.log(stochastic(rng, 300, 16))))
def viterbi(log_A, log_emissions):
    T, K = log_emissions.shape
    score, back = log_emissions[0], np.zeros((T, K), dtype=int)
    for t in range(1, T):
        candidates = score[:, None] + log_A
        back[t] = candidates.argmax(axis=0)
        score = candidates.max(axis=0) + log_emissions[t]
    path = np.zeros(T, dtype=int)
    path[-1] = score.argmax()
    for t in range(T - 1, 0, -1):
        path[t - 1] = back[t, path[t]]
    return path


@on(lambda rng: (rng.normal(size=(200, 2)), 0.1))
def kalman_filter(measurements, dt):
    F, H = np.eye(4), np.eye(2, 4)
    F[0, 2] = F[1, 3] = dt
    x, P, track = np.zeros(4), np.eye(4), []
    for z in measurements:
        x, P = F @ x, F @ P @ F.T + 0.01 * np.eye(4)
        gain = P @ H.T @ np.linalg.inv(H @ P @ H.T + np.eye(2))
        x, P = x + gain @ (z - H @ x), P - gain @ H @ P
        track.append(x)
    return np.array(track)


# Stencils and physics


@on(lambda rng: (rng.random((256, 256)), 0.2))
def heat_equation(u, r):
    u = u.copy()
    for _ in range(20):
        middle = u[1:-1, 1:-1]
        u[1:-1, 1:-1] += r * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * middle)
    return u


@on(lambda rng: (rng.random((200, 200)), rng.random((200, 200)) / 4))
def reaction_diffusion(u, v):
    def laplacian(z):
        return np.roll(z, 1, 0) + np.roll(z, -1, 0) + np.roll(z, 1, 1) + np.roll(z, -1, 1) - 4 * z

    for _ in range(10):
        reaction = u * v * v
        u = u + 0.16 * laplacian(u) - reaction + 0.035 * (1 - u)
        v = v + 0.08 * laplacian(v) + reaction - 0.1 * v
    return u, v


@on(lambda rng: (rng.random((512, 512), np.float32),))
def sobel_edges(image):
    p = np.pad(image, 1, mode="reflect")
    gx = p[:-2, 2:] + 2 * p[1:-1, 2:] + p[2:, 2:] - p[:-2, :-2] - 2 * p[1:-1, :-2] - p[2:, :-2]
    gy = p[2:, :-2] + 2 * p[2:, 1:-1] + p[2:, 2:] - p[:-2, :-2] - 2 * p[:-2, 1:-1] - p[:-2, 2:]
    return np.hypot(gx, gy), np.arctan2(gy, gx)


@on(lambda rng: (rng.normal(size=(500, 3)), rng.random(500)))
def gravity(positions, masses):
    offsets = positions[None, :, :] - positions[:, None, :]
    squares = (offsets**2).sum(-1) + 0.01
    np.fill_diagonal(squares, np.inf)
    return (offsets * (masses / squares**1.5)[:, :, None]).sum(axis=1)


@on(lambda rng: (rng.normal(size=(3, 1000)), 0.005))
def lorenz_ensemble(state, dt):
    def slope(s):
        x, y, z = s
        return np.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])

    for _ in range(40):
        k1 = slope(state)
        k2 = slope(state + dt / 2 * k1)
        k3 = slope(state + dt / 2 * k2)
        state = state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + slope(state + dt * k3))
    return state


@on(lambda rng: (rng.normal(size=(40, 40)),))
def poisson_until_converged(source):
    u = np.zeros_like(source)
    while True:
        new = u.copy()
        new[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4
        new[1:-1, 1:-1] -= source[1:-1, 1:-1] / 4
        if np.abs(new - u).max() < 0.01:
            return new
        u = new


# Option prices and returns


@on(lambda rng: (*rng.uniform(50, 150, (2, 200_000)), rng.uniform(0.1, 2, 200_000), 0.03, 0.2))
def black_scholes(S, K, T, r, sigma):
    d1 = (np.log(S / K) + (r + sigma**2 / 2) * T) / (sigma * np.sqrt(T))
    d2 = d1 - sigma * np.sqrt(T)
    return S * scipy.stats.norm.cdf(d1) - K * np.exp(-r * T) * scipy.stats.norm.cdf(d2)


@on(lambda rng: (rng.normal(size=(5000, 100)), 100.0, 0.03, 0.2))
def asian_option(shocks, strike, r, sigma):
    dt = 1 / shocks.shape[1]
    steps = (r - sigma**2 / 2) * dt + sigma * math.sqrt(dt) * shocks
    paths = 100 * np.exp(np.cumsum(steps, axis=1))
    return math.exp(-r) * np.maximum(paths.mean(axis=1) - strike, 0).mean()


@on(lambda rng: (rng.uniform(90, 110), 100.0, 0.03, 0.2, 300))
def american_put(spot, strike, r, sigma, n):
    up = math.exp(sigma * math.sqrt(1 / n))
    p = (math.exp(r / n) - 1 / up) / (up - 1 / up)
    prices = spot * up ** np.arange(-n, n + 1, 2)
    values = np.maximum(strike - prices, 0)
    for _ in range(n):
        prices = prices[:-1] * up
        values = math.exp(-r / n) * (p * values[1:] + (1 - p) * values[:-1])
        values = np.maximum(values, strike - prices)
    return values[0]


@on(lambda rng: (100 * np.exp(rng.normal(0, 0.01, (2500, 100)).cumsum(0)),))
def drawdowns(prices):
    returns = np.diff(np.log(prices), axis=0)
    worst = (prices / np.maximum.accumulate(prices, axis=0) - 1).min(axis=0)
    return np.sqrt(252) * returns.mean(0) / returns.std(0), worst


# Graphs


@on(lambda rng: (*edges(rng, 20_000, 200_000), 20_000))
def page_rank(sources, targets, n):
    degree = np.maximum(np.bincount(sources, minlength=n), 1)
    rank = np.full(n, 1 / n)
    for _ in range(10):
        new = np.zeros(n)
        np.add.at(new, targets, rank[sources] / degree[sources])
        rank = 0.15 / n + 0.85 * new
    return rank


@on(lambda rng: (np.where(rng.random((150, 150)) < 0.2, rng.random((150, 150)), np.inf),))
def shortest_paths(weights):
    distances = weights.copy()
    np.fill_diagonal(distances, 0)
    for k in range(len(distances)):
        distances = np.minimum(distances, distances[:, k, None] + distances[None, k, :])
    return distances


@on(lambda rng: (np.triu(rng.random((400, 400)) < 0.05, 1),))
def clustering_coefficients(upper):
    A = (upper | upper.T).astype(float)
    degrees = A.sum(axis=1)
    return np.diag(A @ A @ A) / np.maximum(degrees * (degrees - 1), 1)
